"""Batches of fixed shape. A training batch is a pure function of the seed and the step."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases, tiles
from jaxdet.data.augment import pipeline
from jaxdet.data.dataset import Dataset, Example
from jaxdet.data.decoded import cached_reader
from jaxdet.data.geometry import Placement, crop
from jaxdet.data.images import Size
from jaxdet.data.sampling import Epoch, repeat_factors
from jaxdet.structs import Batch

_WHOLE = tiles.Tiling()


def padded_count(count: int, counts: np.ndarray) -> int:
    """The rows that hold `count` boxes: 32, 128, 512 and so on.

    Each size compiles the step once more, so there are few; yet a crowded image slows only its own
    batch. A size shrinks to the largest of the dataset's `counts` that it holds, if that is enough.
    """
    bucket = 32
    while bucket < count:
        bucket *= 4
    most = int(counts[counts <= bucket].max(initial=1))
    return most if count <= most else bucket


def place(example: Example, data: ConfigDict, canvas: Size) -> tuple[Batch, Placement]:
    """One example on the network's canvas, as a batch without its batch axis."""
    placement = canvases.placement(example.image.shape[:2], data, canvas)
    truth = example.truth
    truth = truth.replace(
        ignore=truth.ignored(), masks=truth.masks if data.masks else None, areas=None
    )
    size = np.array(placement.size, np.int32)
    return Batch(placement.place_image(example.image), size, placement.place(truth)), placement


def collate(items: Sequence[Batch], rows: int, batch_size: int) -> Batch:
    """Pad the truth to `rows`, and stack. The last item repeats to fill a short batch."""
    padded = [item.replace(truth=item.truth.pad(rows)) for item in items]
    padded += padded[-1:] * (batch_size - len(items))
    return jax.tree.map(lambda *fields: np.stack(fields), *padded)


def train_batches(dataset: Dataset, config: ConfigDict) -> grain.MapDataset[Batch]:
    """An endless sequence whose item `k` is the batch of step `k`.

    Images that share a canvas have their own sequence, and take turns in proportion to its length.
    """
    data, counts, batch_size = config.data, dataset.box_counts(), config.train.batch_size
    augment = pipeline(data.augment, dataset.class_names)
    factors, read = repeat_factors(dataset, data.repeat_threshold), cached_reader(dataset, data)
    whole = Epoch(factors)
    is_tiled, distinct = bool(tiles.tile_size(data)), np.unique(counts)

    def prepare(
        epoch: Epoch, canvas: Size, turn: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Batch, int]:
        step, slot = turn
        indices, canvas = [epoch.image(slot, rng)], canvases.drawn(config, step) or canvas

        def another() -> Example:
            indices.append(whole.image(int(rng.integers(len(whole))), rng))
            return read(indices[-1])

        example = augment(read(indices[0]), rng, another, canvas)
        # The annotated count picks the padding, so a batch's shape is known without its pixels.
        # That of a large image says nothing about one tile.
        annotated = 0 if is_tiled else counts[indices].sum()
        return place(example, data, canvas)[0], max(annotated, len(example.truth.labels))

    def batch(pairs: Sequence[tuple[Batch, int]]) -> Batch:
        items, needed = zip(*pairs, strict=True)
        return collate(items, padded_count(max(needed), distinct), len(items))

    streams, lengths = list[grain.MapDataset](), []
    for canvas, members in canvases.grouped(canvases.windows(dataset, data), data).items():
        own = np.zeros_like(factors)
        own[members] = factors[members]
        epoch = Epoch(own)
        order = grain.MapDataset.range(len(epoch)).seed((config.seed + len(streams)) % 2**32)
        turns = order.shuffle().repeat().map_with_index(lambda i, slot: (i // batch_size, slot))
        # Grain overflows on the length of an endless sequence batched in ones.
        examples = turns.random_map(functools.partial(prepare, epoch, canvas))[: 2**50]
        streams.append(examples.batch(batch_size, batch_fn=batch))
        lengths.append(len(epoch))
    return grain.MapDataset.mix(streams, lengths) if len(streams) > 1 else streams[0]


class View(NamedTuple):
    """The part of an image that one row of an evaluation batch shows."""

    image: int
    tile: tiles.Tile
    placement: Placement


def eval_batches(
    dataset: Dataset,
    data: ConfigDict,
    batch_size: int,
    pad_to: int = 0,
    tiling: tiles.Tiling = _WHOLE,
) -> grain.MapDataset[tuple[Batch, Sequence[View]]]:
    """Every image once, canvas by canvas: whole, or tile by tile. Rows with no view are filler."""
    distinct = np.unique(dataset.box_counts())
    pieces = [
        (i, tile) for i, r in enumerate(dataset.records) for tile in tiles.cover(r.size, *tiling)
    ]
    # An image's tiles follow one another, so it is decoded once.
    recent, lock = functools.lru_cache(maxsize=2)(dataset.example), threading.Lock()

    def prepare(canvas: Size, number: int) -> tuple[Batch, View]:
        index, tile = pieces[number]
        if tiling.size:
            with lock:
                example = recent(index, data.masks, data.mask_side)
            example = crop(example, *tile.window, min_visible=0.5)
        else:
            example = dataset.example(index, data.masks, data.mask_side)
        item, placement = place(example, data, canvas)
        return item, View(index, tile, placement)

    def batch(pairs: Sequence[tuple[Batch, View]]) -> tuple[Batch, Sequence[View]]:
        items, views = zip(*pairs, strict=True)
        rows = padded_count(max(len(item.truth.labels) for item in items), distinct)
        return collate(items, rows, batch_size), views

    groups = canvases.grouped([tile.window[:1:-1] for _, tile in pieces], data, pad_to)
    return grain.MapDataset.concatenate(
        [
            grain.MapDataset.source(members.tolist())
            .map(functools.partial(prepare, canvas))
            .batch(batch_size, batch_fn=batch)
            for canvas, members in groups.items()
        ]
    )


@contextlib.contextmanager
def prefetched(batches: grain.MapDataset, workers: int) -> Iterator[Iterator[Any]]:
    """Make batches ahead on threads; OpenCV does its work outside the interpreter's lock."""
    threads = workers or min(16, max(1, (os.cpu_count() or 1) // 2))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield iterator
