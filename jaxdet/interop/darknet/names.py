"""The class names that go with a cfg and its weights."""

import contextlib
import logging
from collections.abc import Container, Iterable
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet.conventions import respelt
from jaxdet.data.files import Folder, names_in
from jaxdet.data.formats.yolo_project import read_names
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError
from jaxdet.interop.class_names import distinct, unnamed
from jaxdet.interop.files import existing

log = logging.getLogger(__name__)


def _read(path: Path) -> tuple[str, ...]:
    return tuple(read_names(path, Folder(path.parent), ReadOptions()))


def _counts(config: ConfigDict, classes: int) -> set[int]:
    """A head with a tree also answers in the classes of its map."""
    return {classes, *(len(layer.get("map", ())) for layer in config.model.layers)} - {0}


def _files(folders: Iterable[Path], suffix: str) -> list[Path]:
    paths = (folder / name for folder in folders for name in sorted(names_in(folder)))
    return [path for path in paths if path.suffix == suffix]


def _is_reordered(names: tuple[str, ...], like: tuple[str, ...]) -> bool:
    spellings = respelt(names, like)
    spelt = tuple(spellings.get(name, name) for name in names)
    return spelt != like and set(spelt) == set(like)


def _lists(files: Iterable[Path], counts: Container[int]) -> dict[tuple[str, ...], Path]:
    """The distinct lists of names that have one of these lengths, each with a file that has it."""
    lists = {}
    for path in files:
        with contextlib.suppress(UserError):  # It is not there, or is some other project's.
            if len(names := _read(path)) in counts:
                lists[names] = path
    return lists


def beside(cfg: Path, config: ConfigDict) -> str:
    """The nearest file with as many names as the cfg has classes, unless another contradicts it."""
    home, given = cfg.absolute().parent, Path(config.data.path).expanduser().absolute()
    classes, counts = config.init.classes, _counts(config, config.init.classes)
    if own := _lists([home / f"{cfg.stem}{suffix}" for suffix in (".data", ".names")], counts):
        return str(next(iter(own.values())))
    projects = _files([home, home / "data", home.parent / "data"], ".data")
    near = _lists(projects, [classes]) or _lists(_files([home], ".names"), [classes])
    if given.suffix == ".data" and (of_data := _lists([given], counts)):
        [names] = of_data
        for other, path in near.items():
            if _is_reordered(other, names):
                log.warning(
                    "%s and %s have the same classes in two orders. The weights are taken to have "
                    "the first's; else give --names.", path, given,
                )  # fmt: skip
                return str(path)
        return str(given)
    return str(*near.values()) if len(near) == 1 else ""


def class_names(config: ConfigDict, classes: int) -> tuple[str, ...]:
    """Those of weights that have so many classes."""
    if config.init.names:
        names = _read(path := existing(config.init.names, "--names"))
        if len(names) not in (counts := _counts(config, classes)):
            mapped = "".join(f", and the cfg's map {count}" for count in counts - {classes})
            raise UserError(
                f"--names: {path} has {len(names)} names, but the weights have {classes} classes"
                f"{mapped}. Give one name a line, in the order of their labels."
            )
        log.info("Class names are from %s.", path)
        return distinct(names)
    if len(config.data.class_names) == classes:
        log.warning("The weights' classes are taken to be the data's, in order. Else give --names.")
        return config.data.class_names
    return unnamed(range(classes))
