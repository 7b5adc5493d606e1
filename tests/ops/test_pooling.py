import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet import ops
from jaxdet.ops.pooling import neighbourhoods
from tests.golden.torchvision import record
from tests.references import recorded, tfod_cases, xyxy

close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


@pytest.mark.reference
@pytest.mark.parametrize(("samples", "form"), [*record.POOLINGS, (2, "pyramid"), (0, "pyramid")])
def test_roi_align_equals_torchvision_in_value_and_gradient(samples, form):
    (maps, boxes, weights), strides = record.pooling_case(), record.STRIDES
    if form == "pyramid":
        assert len(set(ops.pyramid_levels(boxes, strides).tolist())) == 4
    else:
        maps, strides = maps[2:3], 16

    def pool(maps):
        crops = ops.roi_align(maps, boxes, strides, size=5, samples=samples, aligned=form is True)
        return (crops * weights).sum(), crops

    gradients, crops = jax.jit(jax.grad(pool, has_aux=True))(maps)
    expected = np.load(recorded("torchvision/roi_align.npz"))
    close(crops, expected[f"{samples}/{form}"])
    for i, gradient in enumerate(gradients):
        close(gradient, expected[f"{samples}/{form}/gradient{i}"])


@tfod_cases("crop_and_resize")
def test_crop_and_resize_equals_tensorflow(case, arrays):
    images = arrays["images"]
    boxes = xyxy(arrays["boxes"]) * np.tile(np.subtract(images.shape[2:0:-1], 1), 2)
    for output, outside in ("native", "zero"), ("matmul", "blend"):
        crop = functools.partial(ops.crop_and_resize, size=case["crop_size"], outside=outside)
        close(jax.jit(jax.vmap(crop))(images, boxes), arrays[output])


def test_a_crop_of_the_whole_map_keeps_its_edges():
    features = np.random.default_rng(0).normal(size=(38, 50, 1)).astype(np.float32)
    for size in 7, 14, 17:
        pool = jax.jit(functools.partial(ops.crop_and_resize, strides=16, size=size))
        [crop] = pool(features, np.array([[0, 0, 49 * 16, 37 * 16]]))
        assert np.all(crop != 0)
        close(crop[:: size - 1, :: size - 1], features[::37, ::49])


def test_a_batch_of_maps_is_refused():
    with pytest.raises(ValueError, match="one image"):
        ops.roi_align(np.zeros((1, 8, 8, 2)), np.zeros((1, 4)))


def test_neighbourhoods_are_what_a_padded_convolution_sees():
    maps = [np.random.default_rng(0).normal(size=(h, w, 2)) for h, w in [(4, 5), (2, 3), (1, 1)]]
    expected = [
        np.pad(x, [(1, 1), (1, 1), (0, 0)])[i : i + 3, j : j + 3]
        for x in maps
        for i, j in np.ndindex(x.shape[:2])
    ]
    close(neighbourhoods(maps, jnp.arange(len(expected))), expected)


@pytest.mark.parametrize("aligned", [True, False])
def test_mask_targets_equal_roi_align_of_the_whole_mask(aligned):
    rng, size = np.random.default_rng(0), (90, 120)
    boxes = np.array([[10, 20, 38, 76], [64, 0, 120, 14], [0, 62, 8, 90]])
    windows = (boxes + rng.uniform(-3, 3, boxes.shape)).astype(np.float32)
    squares, expected, settings = [], [], dict(size=14, aligned=aligned)
    pool = jax.jit(functools.partial(ops.roi_align, samples=0, **settings))
    for (x1, y1, x2, y2), window in zip(boxes, windows, strict=True):
        whole = np.zeros((*size, 1), np.float32)
        whole[y1:y2, x1:x2, 0] = own = rng.integers(0, 2, (y2 - y1, x2 - x1))
        squares.append(255 * own.repeat(56 // (y2 - y1), 0).repeat(56 // (x2 - x1), 1))
        expected.append(pool(whole, window[None]))
    cut = jax.jit(functools.partial(ops.crop_masks, image_size=size, **settings))
    targets = cut(np.uint8(squares), boxes, windows)
    close(targets, np.concatenate(expected)[..., 0])
