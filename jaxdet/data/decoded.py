"""Decoding training images: at no more than the size that is needed, and once if they fit."""

import functools
import math
import mmap
import shutil
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases
from jaxdet.data.augment import greatest_zoom
from jaxdet.data.dataset import Dataset, Example
from jaxdet.data.tiles import tile_size
from jaxdet.runtime import cache_dir, scratch_file


def reductions(dataset: Dataset, data: ConfigDict) -> np.ndarray:
    """For each image, by how much it is shrunk as it is decoded, which a JPEG is quicker for.

    It keeps a pixel for each of the canvas's, however far the augmentations zoom in.
    """
    zoom = greatest_zoom(data.augment)
    if data.resample != "opencv" or math.isinf(zoom):  # Another system's rule is to the pixel.
        return np.ones(len(dataset), int)
    canvas = np.max([canvases.extent(data), *canvases.multiscale(data)], 0)
    spare = (dataset.sizes / (zoom * canvas)).min(1)
    # Turned by its EXIF tag, an image might have its last, partial pixel first.
    headers = (record.seen and record.seen.header for record in dataset.records)
    is_plain = [bool(header and header.kind == "JPEG" and not header.rotated) for header in headers]
    return np.where(is_plain, 2 ** np.log2(spare.clip(1, 8)).astype(int), 1)


def cached_reader(dataset: Dataset, data: ConfigDict) -> Callable[[int], Example]:
    shrunk, tile = reductions(dataset, data), tile_size(data)

    def read(index: int) -> Example:
        return dataset.example(index, data.masks, data.mask_side, int(shrunk[index]))

    if 3 * (dataset.sizes.prod(1) // shrunk**2).sum() <= data.cache_mb * 2**20:
        return functools.cache(lambda index: jax.tree.map(_read_only, read(index)))
    return _OnDisk(dataset, read, tile) if tile else read


def _read_only(value: Any) -> Any:
    """An augmentation that wrote into a cached example would change every later epoch."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


class _OnDisk:
    """Large images in a scratch file, from which a tile reads only its own pixels.

    It takes at most half of the free space. Images past that are decoded each time.
    """

    def __init__(self, dataset: Dataset, read: Callable[[int], Example], tile: int) -> None:
        self._read, self._file, self._lock = read, scratch_file(self), threading.Lock()
        pixels, room = dataset.sizes.prod(1), shutil.disk_usage(cache_dir()).free // 2
        is_large = pixels > 16 * tile**2
        self._kept = is_large & ((3 * pixels * is_large).cumsum() <= room)
        self._stored: dict[int, tuple[int, tuple[int, ...], Example]] = {}

    def __call__(self, index: int) -> Example:
        if not self._kept[index]:
            return self._read(index)
        if index not in self._stored:
            with self._lock:
                if index not in self._stored:
                    self._stored[index] = self._store(self._read(index))
        # A map for each use: the pages that it touched leave this process's memory with it.
        offset, shape, example = self._stored[index]
        length, file = math.prod(shape), self._file.fileno()
        pixels = mmap.mmap(file, length, access=mmap.ACCESS_READ, offset=offset)
        return example._replace(image=np.frombuffer(pixels, np.uint8).reshape(shape))

    def _store(self, example: Example) -> tuple[int, tuple[int, ...], Example]:
        end = self._file.seek(0, 2)
        offset = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
        self._file.write(example.image.data)
        self._file.flush()
        rest = example._replace(image=np.empty((0, 0, 3), np.uint8))
        return offset, example.image.shape, jax.tree.map(_read_only, rest)
