"""A dataset's files: listing them, reading their text, and telling when they have changed."""

import functools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Protocol

import psutil
import webencodings

from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
MAX_DEPTH = 100  # Of nesting in XML, JSON and YAML.


class Blob(Protocol):
    """An encoded image, wherever it lies. `str` of it says where."""

    def read(self) -> bytes: ...

    def stamp(self) -> str:
        """Changes whenever the bytes may have."""


class ImageFile(str):
    """A blob at a path. It is a string because `Path` is too slow to make 100,000 of."""

    __slots__ = ()

    def read(self) -> bytes:
        with open(self, "rb") as file:
            return file.read()

    def stamp(self) -> str:
        return stamp(self)


def full_path(path: str | Path) -> Path:
    """From the file system's root. Unlike `Path.resolve`, it follows no link."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def stamp(path: str | Path) -> str:
    """Any later change to the file, even one that restores its date, changes this."""
    status = os.stat(path)
    # File clocks tick every few milliseconds, or every two seconds. A second edit within the tick
    # of the first would leave no trace, so wait that tick out.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    if 0 <= (age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def walk(root: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, less hidden ones, in order. Links are followed, not in circles."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        above = {os.path.realpath(parent) for parent in (Path(folder), *Path(folder).parents)}
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(Path(folder, name)) not in above
        )
        yield folder, sorted(name for name in names if name[0] != ".")


def files_under(root: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, names in walk(root) for name in names)


def paths_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(names_in(folder))]


def names_in(folder: str | PurePath) -> set[str]:
    """Empty where there is no such folder."""
    try:
        return set(os.listdir(folder))
    except (OSError, ValueError):
        return set()


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


class Folder:
    """The files under a dataset's root, listed once and only if they are needed."""

    def __init__(self, root: Path) -> None:
        self.root, self._prefix = root, os.path.join(root, "")

    @functools.cached_property
    def listing(self) -> list[tuple[str, list[str]]]:
        return list(walk(self.root))

    @functools.cached_property
    def documents(self) -> list[Path]:
        """Every file but the images."""
        return [Path(place, n) for place, names in self.listing for n in names if not is_image(n)]

    def ending(self, *suffixes: str) -> list[Path]:
        return [path for path in self.documents if path.name.lower().endswith(suffixes)]

    def images(self) -> list[str]:
        return [
            os.path.join(place, n) for place, names in self.listing for n in names if is_image(n)
        ]

    def name_of(self, path: str) -> str:
        """What an image is called: its path from the root, or from where the two part."""
        if path.startswith(self._prefix):
            return path[len(self._prefix) :].replace(os.sep, "/")
        return path[len(_shared(self._prefix, os.path.dirname(path))) :].replace(os.sep, "/")


@functools.lru_cache
def _shared(a: str, b: str) -> str:
    return os.path.join(os.path.commonpath([a, b]), "")


def check_size(path: Path, options: ReadOptions, growth: float) -> None:
    """Refuse a file that would not fit in memory, where it takes `growth` times its size."""
    limit = options.max_file_mb * 2**20 or psutil.virtual_memory().total / growth
    if (size := path.stat().st_size) > limit:
        raise UserError(
            f"{path} is too large to read: {size / 2**20:,.0f} MiB, where the limit is "
            f"{limit / 2**20:,.0f}.\nDivide it into several files or, if it will fit in memory, "
            "raise data.max_file_mb."
        )


def read_bytes(path: Path, options: ReadOptions) -> bytes:
    """An annotation that is to be parsed into Python objects."""
    try:
        check_size(path, options, growth=40)
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, options: ReadOptions) -> str:
    try:
        return webencodings.decode(read_bytes(path, options), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from error


def read_lines(path: Path, options: ReadOptions) -> list[str]:
    """The lines of a list, trimmed, without the blank ones."""
    return [line.strip() for line in read_text(path, options).splitlines() if line.strip()]


def finite_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def opening(path: Path, size: int = 2**14) -> str:
    """The first lines of a file, roughly, to tell its kind by."""
    with path.open("rb") as file:
        return webencodings.decode(file.read(size), "utf-8")[0]
