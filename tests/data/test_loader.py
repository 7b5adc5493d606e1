import itertools

import cv2
import jax
import numpy as np
import pytest

from jaxdet import open_dataset
from jaxdet.data import loader
from jaxdet.data.decoded import reductions
from jaxdet.data.prefetching import prefetched
from jaxdet.data.sampling import repeat_factors
from tests.samples import in_memory, random_boxes, tiny_ssd, write


def numbered(counts):
    """Image `i` is all `i`."""
    rng = np.random.default_rng(0)
    images = [np.full((64, 64, 3), i, np.uint8) for i in range(len(counts))]
    return in_memory(images, [[(0, box) for box in random_boxes(rng, n, 30, 30)] for n in counts])


def stream(dataset, config, start, count):
    with prefetched(loader.train_batches(dataset, config)[start:], config.data) as batches:
        return list(itertools.islice(batches, count))


def test_a_batch_depends_on_the_seed_and_the_step_alone(blocks):
    dataset = open_dataset(blocks)
    whole = stream(dataset, tiny_ssd(data__workers=1), 0, 6)
    late = stream(dataset, tiny_ssd(data__workers=4, data__cache_mb=0), 3, 3)
    jax.tree.map(np.testing.assert_array_equal, whole[3:], late)
    assert not np.array_equal(whole[0].images, stream(dataset, tiny_ssd(seed=1), 0, 1)[0].images)
    assert len({image.tobytes() for batch in whole for image in batch.images}) == 48


def test_each_epoch_is_a_new_order_of_every_image():
    batches = stream(numbered([1] * 10), tiny_ssd(data__augment=(), train__batch_size=4), 0, 5)
    first, second = (
        np.concatenate([batch.images[:, 0, 0, 0] for batch in batches]).reshape(2, 10).tolist()
    )
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_no_box_is_dropped_and_a_crowd_pads_only_its_own_batch():
    counts = [0, 3, 40, 10_000, 5, 2]
    batches = stream(numbered(counts), tiny_ssd(data__augment=(), train__batch_size=1), 0, 6)
    shapes = {int(batch.truth.valid.sum()): batch.truth.boxes.shape[1] for batch in batches}
    assert shapes == {0: 5, 2: 5, 3: 5, 5: 5, 40: 40, 10_000: 10_000}


def doubled(example, rng):
    return example._replace(truth=jax.tree.map(lambda x: np.concatenate([x, x]), example.truth))


def scribble(example, rng):
    example.image[0] = 0
    return example


def test_a_users_augmentation_may_add_boxes_but_not_spoil_the_cache():
    [batch] = stream(numbered([20]), tiny_ssd(data__augment=f"{__name__}.doubled"), 0, 1)
    assert batch.truth.valid.sum(1).tolist() == [40] * 8
    with pytest.raises(ValueError, match="read-only"):
        stream(numbered([20]), tiny_ssd(data__augment=f"{__name__}.scribble"), 0, 1)


def test_masks_travel_only_when_asked_for():
    dataset = open_dataset(split="val")
    assert loader.train_batches(dataset, tiny_ssd())[0].truth.masks is None
    truth = loader.train_batches(dataset, tiny_ssd(data__masks=True))[0].truth
    assert truth.masks.shape == (*truth.valid.shape, 56, 56)


def test_mosaics_depend_on_the_seed_and_the_step_alone(blocks):
    dataset, mixing = open_dataset(blocks), dict(data__augment="mosaic,mixup")
    whole = stream(dataset, tiny_ssd(data__workers=1, **mixing), 0, 4)
    late = stream(dataset, tiny_ssd(data__workers=4, **mixing), 2, 2)
    jax.tree.map(np.testing.assert_array_equal, whole[2:], late)
    assert whole[0].truth.valid.sum(1).max() > 8


def test_rare_classes_come_oftener():
    images = [np.full((8, 8, 3), i, np.uint8) for i in range(100)]
    box = (1, 1, 5, 5)
    dataset = in_memory(
        images, [[(1, box)] * 3] + [[(0, box), (2, box)]] * 16 + [[(0, box)]] * 83, "abc"
    )
    factors = [6] + [1.5] * 16 + [1] * 83  # The root of 0.36 over 0.01, 0.16 and 0.99.
    np.testing.assert_allclose(repeat_factors(dataset, 0.36), factors)
    config = tiny_ssd(
        data__augment=(), data__size=32, data__repeat_threshold=0.36, train__batch_size=113
    )
    epochs = np.array([np.bincount(b.images[:, 0, 0, 0]) for b in stream(dataset, config, 0, 20)])
    assert (epochs >= np.floor(factors)).all()
    np.testing.assert_allclose(epochs.mean(0), factors, atol=0.35)


def test_tiles_from_the_scratch_file_are_those_from_memory():
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (2, 301, 403, 3), np.uint8)
    dataset = in_memory(images, [[(0, box) for box in random_boxes(rng, 600, 280, 9)]] * 2)
    tiled = dict(data__augment=[dict(name="random_tile", size=32), "flip", "hsv"])
    kept, mapped = (stream(dataset, tiny_ssd(data__cache_mb=mb, **tiled), 0, 3) for mb in (9, 0))
    jax.tree.map(np.testing.assert_array_equal, kept, mapped)
    assert kept[0].truth.valid.shape == (8, 32)


def test_multi_scale_draws_a_size_every_ten_steps_and_ends_at_a_fixed_one():
    fields = dict(factors=(0.5, 2), final_steps=15)
    config = tiny_ssd(data__size=(64, 128), data__multiscale=fields, train__steps=200)
    config.update(dict(data=dict(augment=()), train=dict(batch_size=1)))
    batches = stream(numbered([1] * 3), config, 0, 200)
    sizes = np.array([batch.images.shape[1:3] for batch in batches])
    assert (sizes[:180].reshape(18, 10, 2) == sizes[:180:10, None]).all()
    assert (sizes[185:] == (64, 128)).all()
    assert len({*sizes[:, 1]}) >= 5
    assert {*sizes[:, 1]} <= {*range(64, 257, 32)}
    assert (abs(sizes[:, 1] / 2 - sizes[:, 0]) <= 16).all()
    assert all(
        (batch.truth.boxes <= np.tile(size[::-1], 2)).all()
        for batch, size in zip(batches, sizes, strict=True)
    )
    jax.tree.map(
        np.testing.assert_array_equal, batches[47:52], stream(numbered([1] * 3), config, 47, 5)
    )


def test_no_batch_is_made_on_a_device(outlined):
    config = tiny_ssd(data__masks=True, data__augment=("mosaic", "ssd_crop", "flip"))
    dataset = open_dataset(outlined)
    with jax.transfer_guard("disallow_explicit"):
        batches = (
            loader.train_batches(dataset, config)[0],
            loader.eval_batches(dataset, config.data, 2)[0][0],
        )
    assert {type(leaf) for leaf in jax.tree.leaves(batches)} == {np.ndarray}


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """A white box on black, at odd sizes: a large and a small JPEG, and a large PNG."""
    root, rows = tmp_path_factory.mktemp("photographs"), ["filename,class,xmin,ymin,xmax,ymax"]
    for name, scale in {"large.jpg": 8, "large.png": 8, "small.jpg": 1}.items():
        image = np.zeros((70 * scale + 3, 90 * scale + 5), np.uint8)
        x1, y1, x2, y2 = scale * np.array([11, 20, 60, 47]) + 1
        image[y1:y2, x1:x2] = 255
        cv2.imwrite(root / name, image)
        rows.append(f"{name},box,{x1},{y1},{x2},{y2}")
    return open_dataset(write(root / "train.csv", "\n".join(rows)).parent)


@pytest.mark.parametrize(
    ("fields", "reduction"),
    [
        (dict(data__augment=("flip", "color_jitter")), 8),
        (dict(data__augment=(dict(name="scale_jitter", scales=(0.5, 1.5)),)), 4),
        (dict(data__augment=("ssd_crop",)), 2),
        (dict(data__augment=(), data__multiscale__sides=(64, 256)), 2),
        (dict(data__augment=("jitter_boxes",)), 1),
        (dict(data__augment=(), data__resample="torchvision"), 1),
    ],
)
def test_a_large_jpeg_is_decoded_no_smaller_than_it_may_be_shown(photographs, fields, reduction):
    assert reductions(photographs, tiny_ssd(**fields).data).tolist() == [reduction, 1, 1]


def test_a_reduced_jpeg_gives_the_batch_of_the_whole_one(photographs):
    config = tiny_ssd(data__augment=(), train__batch_size=1)
    reduced, whole = (loader.train_batches(photographs.take([i]), config)[0] for i in (0, 1))
    np.testing.assert_allclose(reduced.truth.boxes, whole.truth.boxes, atol=0.5)
    for batch in reduced, whole:
        bright = batch.images[0, ..., 0] / 255
        centre = [(bright * (place + 0.5)).sum() / bright.sum() for place in np.indices((64, 64))]
        np.testing.assert_allclose(centre[::-1], batch.truth.boxes.reshape(2, 2).mean(0), atol=0.15)
