"""Which label file goes with an image, and which list of names with a label file."""

import dataclasses
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdet.data.files import Folder, ImageFile, names_in, opening, paths_in, read_lines
from jaxdet.data.formats.yolo_project import SUFFIXES as PROJECTS
from jaxdet.data.formats.yolo_project import has_keys, read_names
from jaxdet.data.layout import is_conventional, split_of
from jaxdet.data.locating import locate
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

_NAMES_FILES = ("classes.txt", "_classes.txt", "_darknet.labels", "labels.txt", "names.txt")
_IMAGES = re.compile(r"(?i)(jpeg)?(images?|imgs?)")


class Item(NamedTuple):
    name: str
    image: ImageFile | None
    labels: str  # The label file, or the list that names an absent image. Empty: there is none.


def first_line(path: Path) -> str:
    return opening(path).strip().partition("\n")[0].strip()


@dataclasses.dataclass
class Labels:
    """Pairs images with their label files, and those with their names."""

    folder: Folder
    options: ReadOptions
    _homes: dict[str, list[tuple[Path, set[str]]]] = dataclasses.field(default_factory=dict)

    def items(self, place: Path) -> list[Item]:
        """The images of a folder, or of a list."""
        images: Sequence[ImageFile | None]
        if place.is_dir():
            written = (self.folder if place == self.folder.root else Folder(place)).images()
            images = [ImageFile(path) for path in written]
        else:
            written = [line.strip('"') for line in read_lines(place, self.options)]
            images = locate(written, place, self.folder, self.options)
        return [
            Item(self.folder.name_of(image), image, self._partner(image))
            if image
            else Item(name, None, str(place))
            for name, image in zip(written, images, strict=True)
        ]

    def _partner(self, image: str) -> str:
        place, name = os.path.split(image)
        if place not in self._homes:
            homes = _label_folders(Path(place), self.folder.root)
            self._homes[place] = [(home, names_in(home)) for home in homes]
        stem = os.path.splitext(name)[0]
        for home, names in self._homes[place]:
            for file in (f"{stem}.txt", f"{stem}.TXT", f"{name}.txt"):
                if file in names:
                    return os.path.join(home, file)
        return ""

    def unused(self, used: set[str]) -> list[str]:
        """Files that lie among the labels and look like labels, but belong to no image."""
        homes = {os.path.dirname(file) for file in used}
        files = [os.path.join(home, name) for home in homes for name in names_in(home)]
        spare = (file for file in sorted(set(files) - used) if file.endswith(".txt"))
        row = re.compile(r"[\d.e+-]+([\s,]+[\d.e+-]+){4,}")
        return [self.folder.name_of(f) for f in spare if row.fullmatch(first_line(Path(f)))]

    def names_near(self, home: Path) -> list[str]:
        """From the nearest folder, at or above the labels, that has a list of classes."""
        root = self.folder.root
        inside = [place for place in home.parents if place.is_relative_to(root)]
        # `train/images` is only a part of a dataset.
        parts = itertools.takewhile(lambda place: is_conventional(place.name), (root, root.parent))
        near = [paths_in(place) for place in (home, *inside)]
        above = [paths_in(part.parent) for part in parts]
        for paths in [*near, self.folder.documents, *above]:
            files = [p for p in paths if p.suffix == ".names" or p.name.lower() in _NAMES_FILES]
            files = files or [p for p in paths if p.suffix in PROJECTS and has_keys(p, "names")]
            lists = {tuple(read_names(file, self.folder, self.options)): file for file in files}
            if len(lists) > 1:
                first, second, *_ = lists.values()
                raise UserError(
                    f"{first} and {second} list different classes. "
                    "Name the right one in data.label_map."
                )
            if lists:
                return list(next(iter(lists)))
        return []


def _label_folders(images: Path, root: Path) -> list[Path]:
    """Where the labels of a folder of images may be, the likeliest first."""
    parts = images.parts
    swapped = [
        Path(*parts[:place], _IMAGES.sub(word, parts[place]), *parts[place + 1 :])
        for place in reversed(range(len(parts)))
        if _IMAGES.search(parts[place])
        for word in ("labels", "Labels", "label", "annotations", "Annotations")
    ]
    homes = [*swapped, images, images / "labels", images.parent / "labels" / images.name]
    if not split_of(Path(images.name), Path()):
        homes.append(images.parent / "labels")
    # The dataset itself may lie in a folder that is called `images`.
    return sorted(homes, key=lambda home: not home.is_relative_to(root))
