"""The files to predict on, as one stream of images and frames."""

import logging
from collections.abc import Container, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.files import IMAGE_SUFFIXES, ImageFile, files_under, is_image
from jaxdet.data.images import Size, UnreadableImageError, read_image
from jaxdet.errors import UserError, first_few
from jaxdet.prediction import video

log = logging.getLogger(__name__)


class Item(NamedTuple):
    name: str  # Of its file, from the input folder.
    pixels: np.ndarray
    frame: int | None = None  # In a video, from 0.
    rate: float = 0.0  # That video's frames in a second.

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]


def find(source: Path, drawn: Container[Path]) -> dict[str, Path]:
    """By the names that their results take. In a folder, what was `drawn` before is passed over."""
    if not source.exists():
        raise UserError(f"--input: {source} does not exist.")
    root, files = source.parent, [source]
    if source.is_dir():
        root, files = source, [path for path in files_under(source) if path.resolve() not in drawn]
    named = {path.relative_to(root).as_posix(): path for path in files}
    media = {name: path for name, path in named.items() if is_image(name) or video.is_video(name)}
    if not media:
        endings = ", ".join([*sorted(IMAGE_SUFFIXES), *video.SUFFIXES])
        raise UserError(f"--input: there is no image or video at {source}. They end in {endings}.")
    if others := [name for name in named if name not in media]:
        log.warning("Files skipped for their type: %d (%s)", len(others), first_few(others, 3))
    return media


class Reader:
    """Decodes a little ahead, on a thread."""

    def __init__(self, files: Mapping[str, Path], config: ConfigDict) -> None:
        self._files, self._megapixels = files, config.data.max_megapixels
        self.expected = sum(1 if is_image(n) else video.length(path) for n, path in files.items())
        self.unreadable = 0  # Files, so far.

    def _items(self) -> Iterator[Item | UserError]:
        for name, path in self._files.items():
            try:
                if is_image(name):
                    yield Item(name, read_image(ImageFile(path), self._megapixels))
                else:
                    yield from (Item(name, *frame) for frame in video.frames(path))
            except UnreadableImageError as error:
                yield error

    def __iter__(self) -> Generator[Item]:
        items = self._items()
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, items, None)
            while (item := coming.result()) is not None:
                coming = pool.submit(next, items, None)
                if isinstance(item, Item):
                    yield item
                else:
                    log.warning("%s", item)
                    self.unreadable += 1
