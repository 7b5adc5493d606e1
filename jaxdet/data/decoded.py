"""Keeping decoded training images, so that an epoch need not decode them again."""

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

from jaxdet.data.dataset import Dataset, Example
from jaxdet.data.tiles import tile_size
from jaxdet.runtime import cache_dir, scratch_file


def cached_reader(dataset: Dataset, data: ConfigDict) -> Callable[[int], Example]:
    read = functools.partial(dataset.example, masks=data.masks, side=data.mask_side)
    if 3 * dataset.sizes.prod(1).sum() <= data.cache_mb * 2**20:
        return functools.cache(lambda index: jax.tree.map(_read_only, read(index)))
    return _OnDisk(dataset, read, tile_size(data)) if tile_size(data) else read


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
