import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import Instances
from jaxdet.data import tiles
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop
from jaxdet.stitching import stitch
from tests.samples import plain_iou


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_tiles_cover_the_image_and_own_each_pixel_once(height, width, size):
    seen, owned = np.zeros((2, height, width), int)
    for tile in tiles.cover((height, width), (size, size)):
        assert tile.cut(seen).shape == (min(size, height), min(size, width))
        tile.cut(seen)[:] = 1
        x1, y1, x2, y2 = np.clip(tile.core, 0, 999).astype(int)
        owned[y1:y2, x1:x2] += 1
    assert (seen == 1).all()
    assert (owned == 1).all()


@given(st.integers(0, 9999))
def test_each_object_is_found_once_and_whole(seed):
    """A detector that sees each tile's part of every object, give or take a pixel."""
    rng = np.random.default_rng(seed)
    corners = 30 * np.mgrid[:17, :13].reshape(2, -1).T + rng.uniform(0, 5, (221, 2))
    boxes = np.hstack([corners, corners + rng.uniform(16, 24, (221, 2))])
    example = Example(
        "", np.zeros((390, 510, 3), np.uint8), Instances.of(boxes, rng.integers(0, 2, 221))
    )
    cover, parts = tiles.cover((390, 510), (128, 128)), []
    for tile in cover:
        seen = crop(example, *tile.window).truth
        noise = rng.uniform(-1, 1, seen.boxes.shape)
        parts.append(seen.replace(boxes=seen.boxes + noise, scores=rng.uniform(0.1, 1, len(noise))))
    found = stitch(cover, parts)
    assert len(found.boxes) == 221
    assert (plain_iou(boxes, found.boxes).max(1) > 0.75).all()
    assert (np.diff(found.scores) <= 0).all()


def test_tiles_with_nothing_in_them():
    cover, nothing = tiles.cover((99, 99), (64, 64)), Instances.of([], [], scores=np.zeros(0))
    assert len(stitch(cover, [nothing] * len(cover)).boxes) == 0
