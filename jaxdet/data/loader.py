"""Batches of fixed shape. A training batch is a pure function of the seed and the step."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases, tiles
from jaxdet.data.augment import pipeline
from jaxdet.data.dataset import Dataset, Example
from jaxdet.data.decoded import cached_reader
from jaxdet.data.geometry import crop
from jaxdet.data.images import Size
from jaxdet.data.placement import Placement
from jaxdet.data.sampling import Epoch, repeat_factors
from jaxdet.errors import blaming, printable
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


class _Drawn(NamedTuple):
    item: Batch
    boxes: int  # The rows that it needs.
    images: list[int]  # Those that went into it.


def train_batches(
    dataset: Dataset, config: ConfigDict, share: range | None = None
) -> grain.MapDataset[Batch]:
    """An endless sequence whose item `k` is the batch of step `k`, or just those rows of it."""
    distinct = np.unique(dataset.box_counts())

    def batch(drawn: list[_Drawn]) -> Batch:
        rows = padded_count(max(one.boxes for one in drawn), distinct)
        return collate([one.item for one in drawn], rows, len(drawn))

    return _draws(dataset, config, share or range(config.train.batch_size)).map(batch)


def image_names(dataset: Dataset, config: ConfigDict, step: int, share: range) -> list[str]:
    """Those behind some rows of a batch, with any that an augmentation mixed in."""
    drawn = _draws(dataset, config, share)[step]
    return [printable(dataset.records[index].name) for one in drawn for index in one.images]


def _preparer(dataset: Dataset, config: ConfigDict, whole: Epoch) -> Callable[..., _Drawn]:
    """The function that reads, augments and places one example. It mixes in images of `whole`."""
    data, counts = config.data, dataset.box_counts()
    augment, read = pipeline(data.augment, dataset.class_names), cached_reader(dataset, data)
    is_tiled = bool(tiles.tile_size(data))

    def prepare(
        epoch: Epoch, canvas: Size, turn: tuple[int, int], rng: np.random.Generator
    ) -> _Drawn:
        step, slot = turn
        indices = [epoch.image(slot, rng)]
        canvas = canvases.drawn(config, step) or canvas

        def another() -> Example:
            indices.append(whole.image(int(rng.integers(len(whole))), rng))
            return read(indices[-1])

        with blaming(f"The loader failed on {dataset.records[indices[0]].name}"):
            example = augment(read(indices[0]), rng, another, canvas)
            item, _ = place(example, data, canvas)
        # The annotated count picks the padding, so that a crop seldom changes a batch's shape.
        # That of a large image says nothing about one tile.
        annotated = 0 if is_tiled else counts[indices].sum()
        return _Drawn(item, max(annotated, len(example.truth.labels)), indices)

    return prepare


def _draws(dataset: Dataset, config: ConfigDict, share: range) -> grain.MapDataset:
    """Images that share a canvas have their own sequence. Those take turns, by their lengths."""
    data, batch_size = config.data, config.train.batch_size
    factors = repeat_factors(dataset, data.repeat_threshold)
    prepare = _preparer(dataset, config, Epoch(factors))

    def rows(examples: grain.MapDataset, step: int) -> list[_Drawn]:
        # An example's generator follows from its place in the whole batch, whoever loads it.
        return [examples[step * batch_size + row] for row in share]

    streams, lengths = list[grain.MapDataset](), []
    for canvas, members in canvases.grouped(canvases.windows(dataset, data), data).items():
        own = np.zeros_like(factors)
        own[members] = factors[members]
        epoch = Epoch(own)
        order = grain.MapDataset.range(len(epoch)).seed((config.seed + len(streams)) % 2**32)
        turns = order.shuffle().repeat().map_with_index(lambda i, slot: (i // batch_size, slot))
        examples = turns.random_map(functools.partial(prepare, epoch, canvas))
        streams.append(grain.MapDataset.range(2**40).map(functools.partial(rows, examples)))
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
    indices: range | None = None,
) -> grain.MapDataset[tuple[Batch, Sequence[View]]]:
    """Every image once, or those `indices`, canvas by canvas. Rows with no view are filler."""
    distinct = np.unique(dataset.box_counts())
    indices = range(len(dataset)) if indices is None else indices
    pieces = [(i, tile) for i in indices for tile in tiles.cover(dataset.records[i].size, *tiling)]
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

    windows = (tile.window for _, tile in pieces)
    groups = canvases.grouped([(height, width) for _, _, width, height in windows], data, pad_to)
    return grain.MapDataset.concatenate(
        [
            grain.MapDataset.source(members.tolist())
            .map(functools.partial(prepare, canvas))
            .batch(batch_size, batch_fn=batch)
            for canvas, members in groups.items()
        ]
    )
