import itertools

import numpy as np
import pytest

import jaxdet
from jaxdet import Instances
from jaxdet.detectors import fcos
from tests.references import real_data
from tests.samples import random_boxes

STRIDES = (8, 16, 32)


def plain_match(boxes, x, y, stride, radius=1.5, reach=4):
    """Tian et al. (2022), for objects that are wider than any stride."""
    least = 0 if stride == 8 else reach * stride / 2
    most = np.inf if stride == 32 else reach * stride
    offers = []
    for row, (x1, y1, x2, y2) in enumerate(boxes):
        sides = x - x1, y - y1, x2 - x, y2 - y
        is_central = max(abs(x - (x1 + x2) / 2), abs(y - (y1 + y2) / 2)) < radius * stride
        if min(sides) > 0 and is_central and least < max(sides) <= most:
            offers.append(((x2 - x1) * (y2 - y1), row))
    return min(offers, default=(0, -1))[1]


def matched(boxes):
    points = [
        (s * (x + 0.5), s * (y + 0.5), s)
        for s in STRIDES
        for y, x in itertools.product(range(256 // s), repeat=2)
    ]
    cells = np.float32([(x - s / 2, y - s / 2, x + s / 2, y + s / 2) for x, y, s in points])
    outputs, truth = fcos.Outputs(cells, None, None, None), Instances.of(boxes, [0] * len(boxes))
    return points, fcos.matches(jaxdet.load_config("fcos"), outputs, truth)[1].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_cells_are_assigned_as_in_the_paper(seed):
    boxes = random_boxes(np.random.default_rng(seed), 8, largest=110) + np.float32([0, 0, 33, 33])
    points, match = matched(boxes)
    assert match == [plain_match(boxes, *point) for point in points]
    assert len(set(match)) > 5


def test_an_object_between_the_points_still_has_a_cell():
    assert matched([[13, 13, 15, 15]] * 8)[1].count(0) == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_default_config_learns_real_data(tmp_path):
    model = jaxdet.train(
        "fcos", tmp_path, overrides={"data.path": real_data("bccd"), "train.steps": 500}
    )
    assert model.evaluate(jaxdet.open_dataset(real_data("bccd"), "val")).scores["AP50"] > 0.87
