import numpy as np
import pytest

from jaxdet.data.augment import AUGMENTATIONS, tf_color
from jaxdet.data.augment.tf_geometric import covering_window
from jaxdet.data.dataset import Example
from jaxdet.structs import Instances
from tests.golden.tfod.seeded import inputs
from tests.references import GOLDEN, xyxy

RECORDED = dict(np.load(GOLDEN / "tfod/seeded/operations.npz"))


class Greatest:
    """A generator that always draws the top of its range."""

    def uniform(self, low, high):
        return high


def apply(example, seed, name, **settings):
    augment = AUGMENTATIONS.bind(AUGMENTATIONS.complete(dict(name=name, **settings)))
    return augment(example, np.random.default_rng(seed))


def painted():
    """A white object on grey."""
    image = np.full((60, 80, 3), 100, np.uint8)
    image[15:45, 20:50] = 255
    return Example("", image, Instances.of([20, 15, 50, 45], [0]))


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("brightness", dict(shift=0.15)),
        ("contrast", dict(factors=(1, 1.4))),
        ("saturation", dict(factors=(1, 1.4))),
        ("hue", dict(shift=0.15)),
        ("gamma", dict(powers=(1, 1.4), gain=1.1)),
    ],
)
def test_colours_change_as_in_tensorflow(name, settings):
    example = Example("", np.ascontiguousarray(inputs.image()[::10, ::10]), None)
    changed = getattr(tf_color, name)(example, Greatest(), **settings).image
    np.testing.assert_allclose(changed, RECORDED[name], atol=0.51)


@pytest.mark.reference
@pytest.mark.parametrize("name", inputs.CROPS)
def test_windows_are_distributed_as_in_tensorflow(name):
    settings = dict(zip(("covered", "aspect", "area"), inputs.CROPS[name], strict=True))
    rng, scale = np.random.default_rng(0), np.array([150, 120] * 2)
    boxes = (xyxy(inputs.BOXES) * scale).round().astype("f4")
    windows = xyxy([covering_window((120, 150), boxes, rng, settings) / scale for _ in range(2000)])
    measures = np.hstack([windows, windows[:, 2:] - windows[:, :2]])
    quantiles = np.quantile(measures, [0.1, 0.3, 0.5, 0.7, 0.9], 0)
    np.testing.assert_allclose(quantiles, RECORDED[name], atol=0.025)


@pytest.mark.parametrize(
    "section",
    [
        dict(name="covering_crop", choices=(dict(covered=0.3, min_visible=0),)),
        dict(name="covering_crop", choices=(dict(pad=((1, 1), (2, 2)), fill=(0, 0, 0)),)),
        dict(name="pad"),
        dict(name="pad", by=(5, 9), fill=(0, 0, 0)),
        dict(name="square_crop"),
        dict(name="rescale"),
        dict(name="large_scale_jitter", size=64, scales=(0.6, 1.5)),
    ],
    ids=lambda section: section["name"],
)
def test_the_box_stays_on_its_object(section):
    boxes = set()
    for seed in range(20):
        _, image, truth = apply(painted(), seed, **section)
        ys, xs = np.nonzero(image[..., 0] > 200)
        np.testing.assert_allclose(
            truth.boxes, [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]], atol=1
        )
        boxes.add((*image.shape, *truth.boxes[0]))
    assert len(boxes) > 10


def test_a_crop_drops_what_it_shows_too_little_of():
    choices, counts = (dict(covered=0.0, area=(0.2, 0.5), min_visible=0.6),), []
    for seed in range(40):
        _, image, truth = apply(painted(), seed, "covering_crop", choices=choices)
        counts.append(len(truth.labels))
        assert counts[-1] == ((image[..., 0] == 255).sum() >= 0.6 * 900)
    assert set(counts) == {0, 1}


def test_boxes_jitter_within_their_share():
    moved = [
        apply(painted(), seed, "jitter_boxes", growth=(0, 0.2)).truth.boxes for seed in range(50)
    ]
    outward = (np.concatenate(moved) - [20, 15, 50, 45]) * [-1, -1, 1, 1]
    assert 0 <= outward.min() < 0.3
    assert 2.7 < outward.max() <= 3


@pytest.mark.parametrize(
    ("section", "least", "most"),
    [
        (dict(name="speckle", factors=(0.5, 0.9)), 4800, 4800),
        (dict(name="black_patches", count=1, probability=1, size=0.2), 144, 144),
        (dict(name="noise_patch", sizes=(10, 10), deviations=(0.5, 0.5)), 20, 100),
        (dict(name="noise_patch", skip=1), 0, 0),
        (dict(name="jpeg", qualities=(10, 10)), 500, 4800),
    ],
)
def test_noise_changes_so_many_pixels_of_a_copy(section, least, most):
    example = painted()
    changed = apply(example, 0, **section)
    assert least <= (changed.image != example.image).any(2).sum() <= most
    np.testing.assert_array_equal(example.image, painted().image)
