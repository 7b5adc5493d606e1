"""Names for the classes of foreign weights, which hold only numbers."""

import collections
import logging
from collections.abc import Sequence
from pathlib import Path

from jaxdet.data.files import read_lines
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

# By their ids, from 1. Ten ids were never annotated, so no model has learnt them.
_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,N/A,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,N/A,"
    "backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,mouse,remote,keyboard,"
    "cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)
_BACKGROUND = "__background__"


def names_file(file: str) -> Path:
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"--names: there is no file {path}.")
    return path


def column_names(columns: int, file: str) -> tuple[str, ...]:
    """A name for each of torchvision's labels. Label 0, the background, need not be in the file."""
    names = [_BACKGROUND, *_COCO.split(",")]
    if file:
        names = read_lines(path := names_file(file), ReadOptions())
        if 0 < len(names) == columns - 1 and names[0].strip("_").lower() != "background":
            names.insert(0, _BACKGROUND)
        if len(names) != columns:
            raise UserError(
                f"--names: {path} has {len(names)} lines, but the weights have {columns - 1} "
                "classes and a background. Give one name a line, in the order of their labels."
                + ("\nCOCO's own weights need no --names." if columns == 91 else "")
            )
    elif columns == len(names):
        log.info("The weights have COCO's 91 labels, and take its names. --names gives others.")
    else:
        log.warning("The weights do not name their classes, so they are numbers. Give --names.")
        names = [str(label) for label in range(columns)]
    return distinct(names)


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """A name that repeats, such as `N/A`, gains its label."""
    counts = collections.Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} {i}" for i, name in enumerate(names))
