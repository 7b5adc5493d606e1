import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import ops
from jaxdet.ops import platforms, suppression
from tests.references import proto, tfod_cases, xyxy
from tests.samples import plain_iou, random_boxes

THRESHOLDS = st.sampled_from([0.0, 0.1, 0.25, 0.3, 0.45, 0.5, 0.6, 0.75, 0.9, 1.0])
same = functools.partial(np.testing.assert_array_equal, strict=True)


def greedy(boxes, scores, threshold, eligible):
    iou, kept = plain_iou(boxes, boxes), []
    for index in np.argsort(-scores, kind="stable"):
        if eligible[index] and not (iou[index, kept] > np.float32(threshold)).any():
            kept.append(index)
    return kept


@given(
    st.integers(0, 9999), THRESHOLDS, st.sampled_from([(1, 3), (40, 100), (700, 20), (700, 700)])
)
def test_nms_equals_greedy(seed, threshold, shape):
    (count, limit), rng = shape, np.random.default_rng(seed)
    boxes, valid = random_boxes(rng, count), rng.random(count) < 0.9
    scores = rng.integers(-50, 50, count).astype(np.float32)  # With ties.
    indices, real = ops.nms(boxes, scores, iou_threshold=threshold, max_output=limit, valid=valid)
    assert indices.shape == (limit,)
    assert (
        np.asarray(indices)[np.asarray(real)].tolist()
        == greedy(boxes, scores, threshold, valid)[:limit]
    )


def test_a_chain_longer_than_a_tile_under_vmap():
    """Each box overlaps only its neighbours, so each verdict waits on the one before."""
    left = np.arange(600, dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    indices, real = jax.vmap(lambda s: ops.nms(boxes, s, 0.5, 400))(np.stack([-left, left]))
    assert real.sum(1).tolist() == [300, 300]
    np.testing.assert_array_equal(indices[:, :300], [range(0, 600, 2), range(599, 0, -2)])


def test_nothing_in_gives_nothing_out():
    assert not ops.nms(np.zeros((0, 4)), np.zeros(0))[1].any()
    assert not ops.multiclass_nms(np.zeros((0, 4)), np.zeros((0, 3))).valid.any()


def test_half_precision_boxes_do_not_overflow():
    boxes = np.array([[0, 0, 900, 900], [0, 0, 900, 890]], np.float16)
    assert ops.nms(boxes, np.array([1.0, 0.5]))[1].sum() == 1


@functools.partial(jax.jit, static_argnames="max_per_class")
def batched(boxes, scores, threshold, max_per_class):
    settings = dict(
        iou_threshold=threshold,
        score_threshold=0.25,
        max_detections=60,
        max_per_class=max_per_class,
    )
    return jax.vmap(functools.partial(ops.multiclass_nms, **settings))(boxes, scores)


@given(st.integers(0, 9999), THRESHOLDS, st.sampled_from([None, 7]))
def test_multiclass_nms_equals_greedy_in_each_class(seed, threshold, max_per_class):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 3 * 150, extent=60).reshape(3, 150, 4)
    # The images of a batch run out of candidates at different times.
    scores = (rng.integers(0, 64, (3, 150, 4)) / 64 * np.array([1, 0.27, 0])[:, None, None]).astype(
        np.float32
    )
    results = jax.device_get(batched(boxes, scores, threshold, max_per_class))
    for i in range(3):
        kept = [
            (-scores[i, index, label], label, index)
            for label, column in enumerate(scores[i].T)
            for index in greedy(boxes[i], column, threshold, column > 0.25)[:max_per_class]
        ]
        expected = [
            (-score, label, boxes[i, index].tolist()) for score, label, index in sorted(kept)[:60]
        ]
        found = results.take(i).take(results.valid[i])
        assert list(zip(found.scores, found.labels, found.boxes.tolist(), strict=True)) == expected


def in_both_forms(monkeypatch, function, *batches):
    """The CPU's form on a CPU, and the GPU's on the device at hand."""
    monkeypatch.setattr(suppression, "_WIDE_TILE", 64)
    with jax.default_device("cpu"):
        plain = jax.jit(jax.vmap(function))(*batches)
    monkeypatch.setattr(platforms, "choose", lambda cpu, other: other())
    return plain, jax.jit(jax.vmap(function))(*batches)


def test_both_forms_of_nms_agree(monkeypatch):
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(rng, 900).reshape(3, 300, 4), rng.integers(0, 50, (3, 300))
    suppress = functools.partial(ops.nms.__wrapped__, max_output=150)  # `jit` would keep one form.
    jax.tree.map(same, *in_both_forms(monkeypatch, suppress, boxes, scores))


@pytest.mark.parametrize(
    ("own_boxes", "settings"),
    [
        (False, dict(max_detections=20, max_per_class=20)),
        (False, dict(max_detections=700, iou_threshold=0.1, score_threshold=-1)),
        (False, dict(distance_power=0.6, iou_threshold=0.3)),
        (True, dict(score_threshold=0.25, iou_threshold=0.25)),
        (True, dict(class_agnostic=True, max_per_class=3)),
        (True, dict(window=np.array([0, 0, 30, 30]), max_per_class=9)),
    ],
)
def test_both_forms_of_multiclass_nms_agree(own_boxes, settings, monkeypatch):
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 3 * 150 * 4, extent=40).reshape(3, 150, 4, 4)
    scores = rng.integers(-8, 64, (3, 150, 4)) / 64 * np.array([1, 0.27, 0])[:, None, None]
    scores[:, :2, 0] = np.nan
    suppress = functools.partial(ops.multiclass_nms, **settings)
    cpu, gpu = in_both_forms(monkeypatch, suppress, boxes if own_boxes else boxes[:, :, 0], scores)
    assert cpu.valid[0].sum() > 15
    jax.tree.map(same, cpu, gpu)


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 9999),
        (dict(distance_power=0.6, class_agnostic=True), 9999),
        (dict(iou_threshold=0.01, max_detections=50), 1),  # The tiles give up on the first image.
    ],
)
def test_tiles_keep_what_picking_one_by_one_keeps(settings, most, monkeypatch):
    """A window that cuts nothing makes it pick. Many scores tie, across the ends of tiles too."""
    monkeypatch.setattr(suppression, "_TILE", 8)
    monkeypatch.setattr(suppression, "_MOST_RANKED", most)
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 3 * 700, extent=40).reshape(3, 700, 4)
    scores = rng.integers(-8, 64, (3, 700, 4)) / 64 * np.array([1, 0.27, 0])[:, None, None]
    scores[:, :2, 0] = np.nan
    suppress = functools.partial(ops.multiclass_nms, **{"iou_threshold": 0.2} | settings)
    tiled, picked = (
        jax.jit(jax.vmap(functools.partial(suppress, window=window)))(boxes, scores)
        for window in (None, np.array([0, 0, 99, 99]))
    )
    assert tiled.valid[0].sum() > 15
    jax.tree.map(same, tiled, picked)


@tfod_cases("nms")
def test_multiclass_nms_agrees_with_tfod(case, arrays):
    fields = proto(case["config"])
    for i, count in enumerate(arrays["num_detections"]):
        given_boxes = arrays["num_valid_boxes"][i] if "num_valid_boxes" in arrays else None
        boxes, scores = xyxy(arrays["boxes"][i, :given_boxes]), arrays["scores"][i, :given_boxes]
        window = xyxy(arrays["clip_window"][i]) if "clip_window" in arrays else None
        found = ops.multiclass_nms(
            boxes[:, 0] if boxes.shape[1] == 1 else boxes,
            scores,
            window,
            iou_threshold=fields.get("iou_threshold", 0.6),
            score_threshold=fields.get("score_threshold", 0),
            max_detections=fields.get("max_total_detections", 100),
            max_per_class=fields.get("max_detections_per_class", 100),
            class_agnostic=fields.get("use_class_agnostic_nms", False),
            soft_sigma=fields.get("soft_nms_sigma", 0),
        )
        assert found.valid.tolist() == [row < count for row in range(len(found.valid))]
        kept = found.boxes[:count]
        if window is not None and fields.get("change_coordinate_frame", True):
            kept = (kept - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
        np.testing.assert_allclose(xyxy(kept), arrays["out_boxes"][i, :count], atol=1e-5)
        np.testing.assert_allclose(found.scores[:count], arrays["out_scores"][i, :count], atol=1e-5)
        np.testing.assert_array_equal(found.labels[:count], arrays["out_classes"][i, :count])


def test_soft_nms_lowers_a_score_by_the_overlap():
    boxes, scores = np.array([[0, 0, 10, 10], [0, 0, 10, 8]]), np.array([[0.9], [0.8]])
    found = ops.multiclass_nms(boxes, scores, soft_sigma=0.5, max_detections=2)
    assert found.scores.tolist() == pytest.approx([0.9, 0.8 * np.exp(-0.64)])


def test_voting_averages_the_near_boxes_by_their_score_for_the_class():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 15], [0, 0, 10, 40]], np.float32)
    scores = np.array([[0, 0.8], [0, 0.4], [0, 0.7]], np.float32)
    voted = ops.vote_boxes(ops.multiclass_nms(boxes, scores, max_detections=3), boxes, scores, 0.6)
    np.testing.assert_allclose(
        voted.boxes, [[0, 0, 10, 11], [0, 0, 10, 40], [0, 0, 0, 0]], atol=1e-5
    )


def test_many_detections_vote_as_few_do():
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(rng, 900, extent=200), rng.random((2, 900, 2), np.float32)
    scores[1, 9:] = 0

    def voted(scores):
        found = ops.multiclass_nms(boxes, scores, max_detections=700)
        parts = [
            ops.vote_boxes(found.take(slice(i, i + 100)), boxes, scores, 0.5).boxes
            for i in range(0, 700, 100)
        ]
        return ops.vote_boxes(found, boxes, scores, 0.5), parts

    whole, parts = jax.jit(jax.vmap(voted))(scores)
    assert whole.valid.sum(1).tolist()[0] == 700
    np.testing.assert_allclose(whole.boxes, np.concatenate(parts, 1), atol=1e-3)
