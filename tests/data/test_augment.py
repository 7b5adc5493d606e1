"""Boxes and masks must stay on the pixels that they mark."""

import colorsys
import functools

import cv2
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import Instances, UserError
from jaxdet.data.augment import AUGMENTATIONS, color, cropping, darknet, pipeline
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import FILL, crop
from jaxdet.data.placement import Placement
from tests.references import recorded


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
    dict(name="quarter_turn"),
    dict(name="crop_to_aspect", aspect=(0.3, 4)),
    dict(name="pad_to_aspect", aspect=(0.3, 4)),
    dict(name="random_tile", size=48, on_objects=0.5),
    dict(name="jitter_borders", amount=0.6, resize=1.5),
]


def augmented(example, seed, *sections, classes=("a", "b"), other=lopsided):
    run = pipeline([AUGMENTATIONS.complete(section) for section in sections], classes)
    return run(example, np.random.default_rng(seed), other, (96, 128))


@pytest.mark.parametrize("section", GEOMETRIC, ids=lambda section: section["name"])
@given(seed=st.integers(0, 9999))
def test_boxes_and_masks_follow_the_pixels(section, seed):
    example, function = lopsided(), AUGMENTATIONS.bind(section)
    _, image, truth = function(example, np.random.default_rng(seed))
    assert truth.boxes.tolist() == marked(image)
    for (x1, y1, x2, y2), mask in zip(truth.boxes.astype(int), truth.masks, strict=True):
        red = image[y1:y2, x1:x2, 1] == 0
        assert ((cv2.resize(mask, (x2 - x1, y2 - y1)) > 127) == red).mean() > 0.95
    np.testing.assert_array_equal(function(example, np.random.default_rng(seed)).image, image)
    np.testing.assert_array_equal(example.image, lopsided().image)
    assert example.truth.boxes.tolist() == [[20, 10, 100, 50]]


@pytest.mark.parametrize("name", AUGMENTATIONS.choices)
def test_each_is_pure_changes_something_and_takes_an_empty_image(name):
    settings = {"random_tile": dict(size=48), "gamma": dict(gain=0.9)}  # It is black and white.
    section, example = dict(name=name, **settings.get(name, {})), lopsided()
    for array in (example.image, *jax.tree.leaves(example.truth)):
        array.flags.writeable = False
    other = functools.partial(crop, lopsided(), 9, 9, 99, 99)
    first, second = (
        [augmented(example, seed, section, other=other) for seed in range(30)] for _ in range(2)
    )
    jax.tree.map(np.testing.assert_array_equal, first, second)
    changed = (lambda x: x.truth.boxes) if name == "jitter_boxes" else (lambda x: x.image)
    assert any(not np.array_equal(changed(result), changed(example)) for result in first)
    assert {(r.image.dtype.name, r.truth.boxes.dtype.name) for r in first} == {("uint8", "float32")}
    for shape in (1, 1, 3), (2, 9, 3):
        empty = Example("b", np.zeros(shape, np.uint8), example.truth.take(slice(0)))
        assert all(augmented(empty, seed, section).image.size for seed in range(20))


def pasted(example):
    """The union of the masks, over the image."""
    canvas = np.zeros(example.image.shape[:2], bool)
    for (x1, y1, x2, y2), mask in zip(example.truth.boxes, example.truth.masks, strict=True):
        (sx, sy), size = ((x2 - x1) / 56, (y2 - y1) / 56), canvas.shape[::-1]
        onto = np.array([[sx, 0, x1 + sx / 2 - 0.5], [0, sy, y1 + sy / 2 - 0.5]])
        canvas |= cv2.warpAffine(mask, onto, size) > 127
    return canvas


def is_red(image):
    return image[..., 0].astype(int) - image[..., 1] > 135


@given(st.integers(0, 9999))
def test_rotation_fits_the_box_to_the_mask_or_to_the_corners(seed):
    section, roomy = (
        dict(name="rotate", degrees=180, probability=1),
        crop(lopsided(), -30, -55, 200, 200),
    )
    turned = augmented(roomy, seed, section)
    red = is_red(turned.image)
    assert (pasted(turned) & red).sum() / (pasted(turned) | red).sum() > 0.93
    np.testing.assert_allclose(turned.truth.boxes, marked(255 * red[..., None]), atol=1.5)
    bare = augmented(roomy._replace(truth=roomy.truth.replace(masks=None)), seed, section)
    np.testing.assert_allclose(bare.truth.boxes, marked(bare.image), atol=2)


@given(st.integers(0, 9999))
def test_a_mosaic_moves_four_images_with_their_objects(seed):
    labels = iter([2, 3, 4])

    def other():
        example = lopsided()
        return example._replace(truth=example.truth.replace(labels=np.int32([next(labels)])))

    result = augmented(lopsided(), seed, "mosaic", other=other)
    assert (result.image.shape, list(labels)) == ((90, 140, 3), [])
    assert len(set(result.truth.labels)) == len(result.truth.labels)
    covered = np.zeros((90, 140), bool)
    for x1, y1, x2, y2 in result.truth.boxes.round().astype(int):
        covered[y1:y2, x1:x2] = True
    assert (covered == (result.image[..., 0] > 127)).mean() > 0.98
    assert (pasted(result) == is_red(result.image)).mean() > 0.99


def test_mixup_keeps_both_images_objects_and_follows_earlier_augmentations():
    always = dict(name="flip", horizontal=1), dict(name="mixup", probability=1)
    black = Example("b", np.zeros((180, 280, 3), np.uint8), lopsided().truth.take([0]))
    result = augmented(black, 0, *always)
    assert result.truth.boxes.tolist() == [[180, 10, 260, 50], [80, 20, 240, 100]]
    assert 90 < result.image[80, 100, 1] < 165
    assert result.truth.masks.shape == (2, 56, 56)


@pytest.mark.parametrize("name", ["crop_to_aspect", "pad_to_aspect"])
def test_aspects(name):
    shapes = [
        augmented(lopsided(), 0, dict(name=name, aspect=(a, a))).image.shape[:2] for a in (1, 2)
    ]
    assert shapes == (
        [(90, 90), (70, 140)] if name == "crop_to_aspect" else [(140, 140), (90, 180)]
    )


def test_tiles_seek_objects():
    vast = crop(lopsided(), -900, -900, 2000, 2000)
    hits = [
        sum(
            len(augmented(vast, s, dict(name="random_tile", size=128, on_objects=p)).truth.labels)
            for s in range(20)
        )
        for p in (0, 1)
    ]
    assert hits[0] < 3 < hits[1] == 20


def test_a_flip_swaps_left_and_right_classes():
    classes = (
        "left_hand",
        "right_hand",
        "TurnLeft",
        "TurnRight",
        "bright",
        "bleft",
        "b",
        "d",
        "left",
    )
    example = Example("a", lopsided().image, Instances.of([[0, 0, 9, 9]] * 10, [*range(9), -1]))

    def labels(**settings):
        section = dict(name="flip", horizontal=1) | settings
        return augmented(example, 0, section, classes=classes).truth.labels.tolist()

    assert labels() == [1, 0, 3, 2, 4, 5, 6, 7, 8, -1]
    assert labels(swap="b=d", swap_sides=False) == [0, 1, 2, 3, 4, 5, 7, 6, 8, -1]
    assert labels(horizontal=0, vertical=1) == [*range(9), -1]
    with pytest.raises(UserError, match="no class 'q'"):
        labels(swap="b=q")


def test_hsv_and_greyscale():
    image = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    example, still = Example("a", image, Instances.of([], [])), dict(hue=0, saturation=0, value=0)

    def in_hsv(pixels):
        return np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255])

    for changed, key in enumerate(still):
        result = augmented(example, 3, dict(name="hsv") | still | {key: 0.4}).image
        moved = np.median(abs((in_hsv(result) - in_hsv(image) + 0.5) % 1 - 0.5), 0)
        assert (moved > 0.02).tolist() == [axis == changed for axis in range(3)]
    grey = augmented(example, 0, dict(name="greyscale", probability=1)).image
    np.testing.assert_allclose(grey, np.repeat(image @ [[0.299], [0.587], [0.114]], 3, -1), atol=1)


def counting(example, rng, context, *, times=1):
    return example._replace(name=f"{context.class_names}{times * context.draw().name}")


def forgetful(example, rng):
    pass


def test_a_users_function():
    assert (
        augmented(lopsided(), 0, dict(name=f"{__name__}.counting", times=2)).name == "('a', 'b')aa"
    )
    with pytest.raises(UserError, match="returned NoneType"):
        augmented(lopsided(), 0, f"{__name__}.forgetful")
    with pytest.raises(UserError, match=r"must take \(example, rng"):
        augmented(lopsided(), 0, f"{__name__}.marked")


def test_a_sliver_becomes_an_ignore_region():
    assert crop(lopsided(), 90, 0, 50, 90, min_visible=0.25).truth.ignore.tolist() == [True]
    assert crop(lopsided(), 50, 0, 50, 90, min_visible=0.25).truth.ignore.tolist() == [False]


@given(st.integers(0, 9999))
def test_ssd_crop_keeps_an_object(seed):
    assert cropping.ssd_crop(lopsided(), np.random.default_rng(seed)).truth.ignored().tolist() == [
        False
    ]


def test_color_jitter_of_zero_is_nothing_and_hue_leaves_grey():
    example, still = lopsided(), dict(brightness=0, contrast=0, saturation=0)
    np.testing.assert_array_equal(
        color.color_jitter(example, np.random.default_rng(0), **still, hue=0).image, example.image
    )
    turned = color.color_jitter(example, np.random.default_rng(0), **still, hue=0.5).image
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


@given(seed=st.integers(0, 9999))
def test_jitter_spans_the_canvas_and_its_box_follows(seed):
    example = augmented(lopsided(), seed, dict(name="jitter", amount=0.15))
    grey = (example.image == 128).all(2)
    assert example.image.shape == (96, 128, 3)
    assert not grey.all(0).any()
    np.testing.assert_allclose(example.truth.boxes, marked(example.image), atol=1)


@pytest.mark.reference
def test_distortion_is_darknets():
    arrays = np.load(recorded("darknet/decode/image_ops.npz"))
    for draws, theirs in zip(arrays["distort_params"], arrays["distort"], strict=True):
        ours = darknet.distorted(255 * arrays["image"].transpose(1, 2, 0), *draws)
        np.testing.assert_allclose(ours, 255 * theirs.transpose(1, 2, 0), atol=0.51)
