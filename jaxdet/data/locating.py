"""Finding the images that an annotation names, however and on whatever machine it was written."""

import collections
import functools
import itertools
import logging
import operator
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxdet.data.files import Folder, ImageFile, full_path, is_image, names_in, walk
from jaxdet.data.layout import is_conventional, split_of, usual_name
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError, first_few

log = logging.getLogger(__name__)

Listing = Iterable[tuple[str, Iterable[str]]]  # Folders, each with the names of its files.


def image_folder(folder: Folder, options: ReadOptions) -> Folder:
    if not options.image_root:
        return folder
    if not (root := full_path(options.image_root)).is_dir():
        raise UserError(f"data.image_root: {root} is not a folder.")
    return Folder(root)


def locate(
    written: Sequence[str], annotation: Path, folder: Folder, options: ReadOptions
) -> list[ImageFile | None]:
    """Each path as it is written or, failing that, the file of its name. None if there is none."""
    home = annotation.parent
    if options.image_root:
        folder = image_folder(folder, options)
        bases, above = [folder.root], []
    else:
        twin = annotation.stem.removeprefix("instances_")  # As in the official COCO layout.
        twins = [home.parent / twin, home.parent / "images" / twin]
        bases = [home, *(twins if twin != annotation.stem else ()), folder.root]
        above = [home.parent, home.parent.parent]  # Darknet's lists start from where it is run.

    @functools.cache
    def places(place: str) -> list[tuple[str, set[str]]]:
        starts = bases + above if place else bases
        paths = (os.path.normpath(os.path.join(s, os.path.expanduser(place))) for s in starts)
        return [(os.path.join(path, ""), names_in(path)) for path in dict.fromkeys(paths)]

    def as_written(path: str) -> ImageFile | None:
        place, _, name = path.rpartition("/")
        for prefix, names in places(place):
            if name in names:
                return ImageFile(prefix + name)
        return None

    paths = [path.replace("\\", "/") for path in written]
    found = [as_written(path) for path in paths]
    if lost := {path for path, file in zip(paths, found, strict=True) if file is None}:
        search = functools.partial(
            _by_name, lost, set(filter(None, found)), annotation, folder.root, options
        )
        others = search(folder.listing)
        if not others and not any(found) and not options.image_root:
            others = search(_beside(folder.root))
        found = [file or others.get(path) for path, file in zip(paths, found, strict=True)]
    return found


def _beside(root: Path) -> Iterator[tuple[str, Iterable[str]]]:
    """Where images lie when the root holds only annotations. It is not all of a home folder."""
    if is_conventional(root.name):
        yield str(root.parent), names_in(root.parent)
    for name in sorted(names_in(root.parent) - {root.name}):
        if is_conventional(name):
            yield from walk(root.parent / name)


def _spelling(name: str) -> str:
    """Windows and macOS, where the annotation may have been made, take these for one name."""
    return unicodedata.normalize("NFC", name).casefold()


def _in_common(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def _by_name(
    lost: set[str],
    taken: set[ImageFile],
    annotation: Path,
    root: Path,
    options: ReadOptions,
    listing: Listing,
) -> dict[str, ImageFile]:
    """The best file of each lost path's name. `taken` are those that other paths have found."""
    wanted = {path: _spelling(path.rpartition("/")[2]) for path in sorted(lost)}
    files = _namesakes(set(wanted.values()), listing)

    @functools.cache
    def split(path: str | Path) -> str:
        return usual_name(split_of(Path(path), root) or "")

    @functools.cache
    def fit(written: str, place: str) -> tuple[int, bool, int]:
        """By the ending that the two share, then by their split, then by nearness."""
        theirs, ours = written.split("/"), Path(place).parts
        tail, nearness = _in_common(theirs[::-1], ours[::-1]), _in_common(annotation.parts, ours)
        return tail, split(place) == split(annotation), nearness

    # Where splits keep their images apart, `val/0.jpg` is no stand-in for a lost `train/0.jpg`.
    own = split(annotation)
    holders = {place for pairs in files.values() for place, _ in pairs}
    holders |= {os.path.dirname(file) for file in taken}
    apart = own and own in map(split, holders) and not options.image_root

    claims, elsewhere = collections.defaultdict[str, list](list), []
    for path, spelling in wanted.items():
        written, _, name = path.rpartition("/")
        ranked = sorted(
            ((*fit(written, place), other == name), os.path.join(place, other))
            for place, other in files.get(spelling, ())
            if not apart or split(place) in ("", own) or fit(written, place)[0]
        )
        if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
            raise UserError(
                f"{annotation}: for {path}, either could be meant: {ranked[-2][1]} or "
                f"{ranked[-1][1]}.\nWrite its path from {annotation.parent}, or name the images' "
                "folder in data.image_root."
            )
        if not ranked and spelling in files:
            elsewhere.append(os.path.join(*files[spelling][0]))
        elif ranked and ranked[-1][1] not in taken:
            best_fit, file = ranked[-1]
            claims[file].append((best_fit, path))

    if elsewhere:
        log.warning(
            "%s: names found only in another split's folder: %d (%s). If those are the images "
            "meant, say --config.data.image_root=%s.",
            annotation, len(elsewhere), first_few(elsewhere, 2), root,
        )  # fmt: skip
    return _settled(claims, annotation)


def _namesakes(spellings: set[str], listing: Listing) -> dict[str, list[tuple[str, str]]]:
    """For each spelling, the folder and name of every file that it could mean."""
    files = collections.defaultdict(list)
    for place, names in listing:
        for name in names:
            spelling = _spelling(name)
            # Some annotations give only the stem.
            stem = spelling.rpartition(".")[0] if is_image(name) else None
            for key in spellings.intersection((spelling, stem)):
                files[key].append((place, name))
    return files


def _settled(claims: dict[str, list[tuple[tuple, str]]], annotation: Path) -> dict[str, ImageFile]:
    """A file goes to the path that fits it best: it cannot be both `a/0.jpg` and `b/0.jpg`."""
    chosen = {}
    for file, rivals in claims.items():
        rivals.sort()
        if len(rivals) > 1 and rivals[-1][0] == rivals[-2][0]:
            raise UserError(
                f"{annotation}: {file} could be either {rivals[-2][1]} or {rivals[-1][1]}.\n"
                f"Write their paths from {annotation.parent}."
            )
        chosen[rivals[-1][1]] = ImageFile(file)
    return chosen
