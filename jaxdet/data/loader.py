"""Batches of fixed shape. A training batch is a pure function of the seed and the step."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.augment import AUGMENTATIONS
from jaxdet.data.dataset import Dataset, Example
from jaxdet.data.geometry import Placement
from jaxdet.structs import Batch


def padded_count(count: int, most: int) -> int:
    """The rows that hold `count` boxes: 32, 128, 512 and so on, or `most` if that is enough.

    Each size compiles the step once more, so there are few; yet one crowded image slows only its
    own batch. `most` is the dataset's largest count.
    """
    bucket = 32
    while bucket < count:
        bucket *= 4
    return bucket if count > most else min(bucket, max(most, 1))


def place(example: Example, data: ConfigDict) -> tuple[Batch, Placement]:
    """One example on the network's canvas, as a batch without its batch axis."""
    placement = Placement.of(example.image.shape[:2], data.size, data.resize)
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
    """An endless sequence whose item `k` is the batch of step `k`."""
    data, counts = config.data, dataset.box_counts()
    augmentations = [AUGMENTATIONS.bind(section) for section in data.augment]
    read = dataset.__getitem__
    if (
        3 * sum(h * w for h, w in (record.size for record in dataset.records))
        <= data.cache_mb * 2**20
    ):
        read = functools.cache(lambda index: jax.tree.map(_read_only, dataset[index]))

    def prepare(index: int, rng: np.random.Generator) -> tuple[Batch, int]:
        example = read(index)
        if not data.masks:
            example = example._replace(truth=example.truth.replace(masks=None))
        for augment in augmentations:
            example = augment(example, rng)
        # The annotated count picks the padding, so a batch's shape is known without its pixels.
        return place(example, data)[0], max(counts[index], len(example.truth.labels))

    def batch(pairs: Sequence[tuple[Batch, int]]) -> Batch:
        items, needed = zip(*pairs, strict=True)
        return collate(items, padded_count(max(needed), counts.max()), len(items))

    order = grain.MapDataset.range(len(dataset)).seed(config.seed).shuffle().repeat()
    order = order[: 2**50]  # Grain overflows on the length of an endless sequence batched in ones.
    return order.random_map(prepare).batch(config.train.batch_size, batch_fn=batch)


def eval_batches(
    dataset: Dataset, data: ConfigDict, batch_size: int
) -> grain.MapDataset[tuple[Batch, Sequence[Placement]]]:
    """Every example once, in order. Only the images that have a placement are real."""
    most = dataset.box_counts().max()

    def batch(pairs: Sequence[tuple[Batch, Placement]]) -> tuple[Batch, Sequence[Placement]]:
        items, placements = zip(*pairs, strict=True)
        rows = padded_count(max(len(item.truth.labels) for item in items), most)
        return collate(items, rows, batch_size), placements

    examples = grain.MapDataset.range(len(dataset)).map(lambda index: place(dataset[index], data))
    return examples.batch(batch_size, batch_fn=batch)


@contextlib.contextmanager
def prefetched(batches: grain.MapDataset, workers: int) -> Iterator[Iterator[Any]]:
    """Make batches ahead on threads; OpenCV does its work outside the interpreter's lock."""
    threads = workers or min(16, max(1, (os.cpu_count() or 1) // 2))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield iterator


def _read_only(value: Any) -> Any:
    """An augmentation that wrote into a cached example would change every later epoch."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
