import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import ops
from tests.references import proto, tfod_cases, xyxy
from tests.samples import plain_iou, random_boxes

KINDS = ("iou", "giou", "diou", "ciou")


def by_the_papers(a, b):
    iou = plain_iou(a[None], b[None])[0, 0]
    (wa, ha), (wb, hb) = a[2:] - a[:2], b[2:] - b[:2]
    w, h = max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])
    union = (wa * ha + wb * hb) / (1 + iou)
    diou = iou - math.dist(a[:2] + a[2:], b[:2] + b[2:]) ** 2 / 4 / (w * w + h * h)
    v = 4 / math.pi**2 * (math.atan(wa / ha) - math.atan(wb / hb)) ** 2
    ciou = diou - v * v / (1 - iou + v + 1e-12)
    return dict(iou=iou, giou=iou - (w * h - union) / (w * h), diou=diou, ciou=ciou)


@given(seed=st.integers(0, 999), kind=st.sampled_from(KINDS))
def test_iou_and_its_forms(seed, kind):
    rng = np.random.default_rng(seed)
    a, b = random_boxes(rng, 4, extent=30), random_boxes(rng, 5, extent=30)
    expected = [[by_the_papers(x, y)[kind] for y in b] for x in a]
    np.testing.assert_allclose(ops.pairwise_iou(a, b, kind), expected, atol=1e-5)
    np.testing.assert_allclose(ops.iou_loss(a, a, kind=kind), 0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_boxes_have_finite_gradients(kind):
    boxes = np.array([[0, 0, 0, 0], [3, 3, 3, 9], [1, 1, 5, 5]], np.float32)
    value, gradient = jax.jit(jax.value_and_grad(lambda a: ops.pairwise_iou(a, boxes, kind).sum()))(
        boxes
    )
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


def test_clip_and_coverage():
    boxes, window = np.array([[-5.0, 2, 5, 30]]), np.array([0.0, 0, 10, 16])
    assert ops.clip(boxes, window).tolist() == [[0, 2, 5, 16]]
    assert ops.pairwise_coverage(window[None], boxes).tolist() == [[0.25]]


@tfod_cases("box_coder")
def test_coder_agrees_with_tfod(case, arrays):
    fields = dict(x_scale=10, y_scale=10, width_scale=5, height_scale=5) | proto(case["config"])
    scales, anchors = tuple(fields.values()), xyxy(arrays["anchors"])
    encoded = ops.encode_boxes(xyxy(arrays["boxes"]), anchors, scales)
    decoded = ops.decode_boxes(xyxy(arrays["codes"]), anchors, scales, max_growth=math.inf)
    np.testing.assert_allclose(encoded, xyxy(arrays["encoded"]), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(decoded, xyxy(arrays["decoded"]), rtol=1e-5, atol=1e-5)


@given(st.integers(0, 999))
def test_decoding_undoes_encoding(seed):
    boxes, anchors = random_boxes(np.random.default_rng(seed), 40).reshape(2, 20, 4)
    np.testing.assert_allclose(
        ops.decode_boxes(ops.encode_boxes(boxes, anchors), anchors), boxes, atol=1e-3
    )


def test_a_wild_code_stays_finite():
    assert np.isfinite(ops.decode_boxes(np.full(4, 1e4), np.array([0.0, 0, 9, 9]))).all()
