import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from jaxdet import Instances
from jaxdet.data.masks import over_box
from jaxdet.data.pasting import Patch, patches
from jaxdet.data.placement import Placement


def bitmap(patch, size):
    whole = np.zeros(size, np.uint8)
    whole[patch.window] = patch.inside
    return whole


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.5, 0.9, 1]))
def test_run_lengths_equal_pycocotools(seed, density):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 7, 2).tolist())
    (top, left), (bottom, right) = np.sort(rng.integers(-2, 9, (2, 2)).clip(0, size), 0)
    patch = Patch(left, top, rng.random((bottom - top, right - left)) < density)
    expected = coco_mask.encode(np.asfortranarray(bitmap(patch, size)))
    assert patch.rle(size) == {"size": list(size), "counts": expected["counts"].decode()}


@pytest.mark.parametrize("box", [(10, 20, 38, 41), (0, 0, 160, 120), (150, 3, 160, 115)])
def test_pasting_undoes_cutting(box):
    (x1, y1, x2, y2), (y, x) = box, np.indices((120, 160)) + 0.5
    across, down = (x - x1) / (x2 - x1), (y - y1) / (y2 - y1)
    mask = ((across > 0) & (down < 1) & (across < down)).astype(np.uint8)  # A lopsided triangle.
    rows = Instances.of([box], [0], masks=over_box(mask, np.array(box, float), mask.shape)[None])
    pasted = bitmap(*patches(rows, mask.shape), mask.shape)
    assert (pasted & mask).sum() / (pasted | mask).sum() > 0.98


def test_a_mask_in_a_vast_image_costs_only_its_own_window():
    rows = Instances.of([[30_000, 9, 30_010, 29]], [0], masks=np.full((1, 28, 28), 255.0))
    [patch] = patches(rows, (40_000, 40_000))
    assert patch.inside.size < 400
    assert coco_mask.toBbox(patch.rle((40_000, 40_000))).tolist() == [30_000, 9, 10, 20]


def test_a_box_that_reaches_into_the_padding_keeps_its_mask_in_place():
    lower_half = np.zeros((1, 28, 28), np.float32)
    lower_half[:, 14:] = 255
    found = Instances.of([[10, 5, 30, 65]], [0], masks=lower_half)
    found = Placement.of((50, 100), (100, 100), "letterbox").restore(found)  # 25 rows of padding.
    rows = bitmap(*patches(found, (50, 100)), (50, 100)).any(1)
    assert np.flatnonzero(rows)[[0, -1]].tolist() == [10, 39]
