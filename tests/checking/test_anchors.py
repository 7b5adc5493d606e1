import numpy as np
import pytest

from jaxdet import load_config
from jaxdet.checking import anchors
from jaxdet.ops.anchors import ANCHORS
from tests.samples import plain_iou, random_boxes

GRIDS, STRIDES = [(12, 16), (6, 8), (1, 1)], [8, 16, 128]


@pytest.mark.parametrize("name", ANCHORS.choices)
def test_best_ious_are_those_of_all_pairs(name):
    levels = ANCHORS.choices[name](GRIDS, STRIDES, (96, 128))
    boxes = random_boxes(np.random.default_rng(0), 300, largest=70)
    expected = plain_iou(boxes, np.concatenate([level.reshape(-1, 4) for level in levels])).max(1)
    np.testing.assert_allclose(anchors.best_ious(boxes, levels), expected, atol=1e-5)


@pytest.mark.parametrize("name", ANCHORS.choices)
def test_every_generator_gets_better_settings(name):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.9, 1.1, (200, 2)) * (48, 8)]).astype(
        np.float32
    )
    config = load_config(
        "ssd", {"model.anchors": name, "model.matcher": "argmax", "data.size": (96, 128)}
    )
    report = anchors.examine(boxes, np.arange(200), config, GRIDS, STRIDES)
    assert report.better[-1].missed(0.5) < report.now.missed(0.5) - 0.2
    assert report.unmatched == 0


def test_boxes_that_lose_their_anchor_to_a_neighbour_are_unmatched():
    config = load_config("ssd", {"model.matcher": "argmax", "data.size": (96, 128)})
    boxes = np.float32([[40, 40, 42, 42]] * 4)
    assert anchors.examine(boxes, np.array([0, 0, 0, 1]), config, GRIDS, STRIDES).unmatched == 0.5
