import collections

import numpy as np
import pytest

from jaxdet.data import canvases, loader
from tests.samples import in_memory, tiny_ssd

SHAPES = [(40, 60)] * 6 + [(60, 40)] * 3 + [(50, 50), (30, 200), (41, 59)]


def config(**overrides):
    return tiny_ssd(**dict(data__resize="shorter_side", data__size=(64, 128)) | overrides)


@pytest.fixture(scope="module")
def dataset():
    """Each image is of one grey, which tells its index, and its box is all of it."""
    images = [np.full((*shape, 3), i, np.uint8) for i, shape in enumerate(SHAPES)]
    return in_memory(images, [[(0, (0, 0, w, h))] for h, w in SHAPES])


@pytest.mark.parametrize("resample", ["opencv", "torchvision"])
@pytest.mark.parametrize(("buckets", "count"), [(1, 2), (2, 3), (3, 5)])
def test_any_image_takes_one_of_a_few_canvases_at_its_own_scale(buckets, count, resample):
    data = config(data__size=(800, 1333), data__buckets=buckets, data__resample=resample).data
    sizes = [(500, 500), (1, 9000), *np.random.default_rng(0).integers(20, 3000, (300, 2)).tolist()]
    assert len(canvases.grouped(sizes, data)) == count
    for size in sizes:
        scale = min(800 / min(size), 1333 / max(size))
        placed = canvases.placement(size, data)
        tight = canvases.placement(size, data, canvases.canvas_for(size, data, pad_to=32))
        assert placed.resized == tight.resized
        np.testing.assert_allclose(placed.resized, np.multiply(size, scale), atol=1.001)
        assert all(0 <= gap < 32 for gap in np.subtract(tight.canvas, tight.resized))
        assert min(np.subtract(placed.canvas, placed.resized)) >= 0


def test_batches_hold_one_canvas_and_every_image_comes_as_often(dataset):
    settings = config(train__batch_size=2, data__augment=())
    batches, seen, shapes = loader.train_batches(dataset, settings), collections.Counter(), set()
    for batch in (batches[step] for step in range(120)):
        shapes.add(batch.images.shape[1:3])
        for image, size, boxes in zip(batch.images, batch.sizes, batch.truth.boxes, strict=True):
            seen[index := image[0, 0, 0]] += 1
            assert image.shape[:2] == canvases.canvas_for(SHAPES[index], settings.data)
            np.testing.assert_allclose(boxes[0], [0, 0, *size[::-1]], atol=1e-4)
    assert shapes == {(64, 64), (64, 96), (96, 64), (64, 128)}
    assert sorted(seen) == list(range(12))
    assert max(seen.values()) - min(seen.values()) <= 2
    again = loader.train_batches(dataset, settings)[77:][0]
    np.testing.assert_array_equal(again.images, batches[77].images)


def test_an_augmentation_that_changes_the_shape_adds_no_canvas(dataset):
    batches = loader.train_batches(dataset, config(data__augment=("quarter_turn", "ssd_crop")))
    assert len({batches[step].images.shape for step in range(30)}) == 4


def test_evaluation_sees_each_image_once(dataset):
    batches = list(loader.eval_batches(dataset, config().data, 4))
    assert sorted(view.image for _, views in batches for view in views) == list(range(12))
    for batch, views in batches:
        assert batch.images[: len(views), 0, 0, 0].tolist() == [view.image for view in views]
