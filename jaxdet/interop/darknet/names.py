"""The class names that go with a cfg and its weights."""

import contextlib
import logging
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet.data.files import Folder, names_in
from jaxdet.data.formats.yolo_project import read_names
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError
from jaxdet.interop.class_names import distinct, names_file

log = logging.getLogger(__name__)


def _read(path: Path) -> tuple[str, ...]:
    return tuple(read_names(path, Folder(path.parent), ReadOptions()))


def _counts(config: ConfigDict, classes: int) -> set[int]:
    """A head with a tree also answers in the classes of its map."""
    return {classes, *(len(layer.get("map", ())) for layer in config.model.layers)} - {0}


def beside(cfg: Path, config: ConfigDict) -> str:
    """The nearest file with as many names as the cfg has classes, unless another contradicts it."""
    home, given = cfg.absolute().parent, Path(config.data.path).expanduser().absolute()
    folders = home, home / "data", home.parent / "data"
    near = [folder / name for folder in folders for name in sorted(names_in(folder))]
    for files in (
        [given] if given.suffix == ".data" else [],
        [home / f"{cfg.stem}.data"],
        [home / f"{cfg.stem}.names"],
        [path for path in near if path.suffix == ".data"],
        [path for path in near if path.suffix == ".names" and path.parent == home],
    ):
        lists = {}
        for path in files:
            with contextlib.suppress(UserError):  # It is some other project's.
                if len(names := _read(path)) == config.init.classes:
                    lists[names] = path
        if lists:
            return str(lists.popitem()[1]) if len(lists) == 1 else ""
    return ""


def class_names(config: ConfigDict, classes: int) -> tuple[str, ...]:
    """Those of weights that have so many classes."""
    if config.init.names:
        names = _read(path := names_file(config.init.names))
        if len(names) not in _counts(config, classes):
            raise UserError(
                f"--names: {path} has {len(names)} names, but the weights have {classes} classes. "
                "Give one name a line, in the order of their labels."
            )
        log.info("Class names are from %s.", path)
        return distinct(names)
    if len(config.data.class_names) == classes:
        log.warning("The weights' classes are taken to be the data's, in order. Else give --names.")
        return config.data.class_names
    log.warning("The weights do not name their classes, so they are numbers. Give --names.")
    return tuple(map(str, range(classes)))
