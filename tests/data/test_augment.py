"""Boxes and masks must stay on the pixels that they mark."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import Instances
from jaxdet.data import augment
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import FILL, Placement, crop


def lopsided():
    """A white box whose top left quarter is red, and is the mask."""
    image, mask = np.zeros((90, 140, 3), np.uint8), np.zeros((1, 56, 56), np.uint8)
    image[10:50, 20:100], image[10:30, 20:60], mask[:, :28, :28] = 255, (255, 0, 0), 255
    return Example("a", image, Instances.of([[20, 10, 100, 50]], [1], masks=mask))


def marked(image):
    ys, xs = np.nonzero(image[..., 0] > 200)
    return [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]] if len(xs) else []


GEOMETRIC = [
    dict(name="flip", vertical=0.5),
    dict(name="scale_jitter", scales=(0.5, 3), aspect=1.5, shift=0.5),
    dict(name="zoom_out"),
    dict(name="ssd_crop"),
]


@pytest.mark.parametrize("section", GEOMETRIC, ids=lambda section: section["name"])
@given(seed=st.integers(0, 9999))
def test_boxes_and_masks_follow_the_pixels(section, seed):
    example, function = lopsided(), augment.AUGMENTATIONS.bind(section)
    _, image, truth = function(example, np.random.default_rng(seed))
    assert truth.boxes.tolist() == marked(image)
    for (x1, y1, x2, y2), mask in zip(truth.boxes.astype(int), truth.masks, strict=True):
        red = image[y1:y2, x1:x2, 1] == 0
        assert ((cv2.resize(mask, (x2 - x1, y2 - y1)) > 127) == red).mean() > 0.95
    np.testing.assert_array_equal(function(example, np.random.default_rng(seed)).image, image)
    np.testing.assert_array_equal(example.image, lopsided().image)
    assert example.truth.boxes.tolist() == [[20, 10, 100, 50]]


@pytest.mark.parametrize(
    "section", [*GEOMETRIC, dict(name="color_jitter")], ids=lambda section: section["name"]
)
def test_each_changes_something_and_takes_an_empty_image(section):
    function, example = augment.AUGMENTATIONS.bind(section), lopsided()
    empty = Example("b", np.zeros((1, 1, 3), np.uint8), Instances.of([], []))
    rngs = [np.random.default_rng(seed) for seed in range(20)]
    assert any(not np.array_equal(function(example, rng).image, example.image) for rng in rngs)
    assert all(function(empty, rng).image.size for rng in rngs)


def test_a_sliver_becomes_an_ignore_region():
    assert crop(lopsided(), 90, 0, 50, 90, min_visible=0.25).truth.ignore.tolist() == [True]
    assert crop(lopsided(), 50, 0, 50, 90, min_visible=0.25).truth.ignore.tolist() == [False]


@given(st.integers(0, 9999))
def test_ssd_crop_keeps_an_object(seed):
    assert augment.ssd_crop(lopsided(), np.random.default_rng(seed)).truth.ignored().tolist() == [
        False
    ]


def test_color_jitter_of_zero_is_nothing_and_hue_leaves_grey():
    example, still = lopsided(), dict(brightness=0, contrast=0, saturation=0)
    np.testing.assert_array_equal(
        augment.color_jitter(example, np.random.default_rng(0), **still, hue=0).image, example.image
    )
    turned = augment.color_jitter(example, np.random.default_rng(0), **still, hue=0.5).image
    assert turned[40, 80].tolist() == [255, 255, 255]
    assert turned[15, 25].tolist() != [255, 0, 0]


@pytest.mark.parametrize(
    ("mode", "box", "size"),
    [
        ("stretch", [10, 8, 50, 40], (72, 70)),
        ("keep_aspect", [10, 5, 50, 25], (45, 70)),
        ("letterbox", [10, 18, 50, 38], (58, 70)),
    ],
)
def test_resizing_and_back(mode, box, size):
    _, image, truth = lopsided()
    placement = Placement.of(image.shape[:2], (72, 70), mode)
    canvas, placed = placement.place_image(image), placement.place(truth)
    assert (canvas.shape, placement.size) == ((72, 70, 3), size)
    assert placed.boxes.tolist() == marked(canvas) == [box]
    assert (canvas[size[0] :] == FILL).all()
    np.testing.assert_allclose(placement.restore(placed.pad(3)).boxes, truth.boxes, atol=1e-4)


def test_shrinking_skips_no_pixel():
    stripes = np.zeros((800, 800, 3), np.uint8)
    stripes[:, ::8] = 255
    assert abs(Placement.of((800, 800), (100, 100), "stretch").place_image(stripes).mean() - 32) < 1
