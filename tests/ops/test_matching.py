"""Matchers and the target assigner.

Where the TF API's recorded values hold a plain bug, the input or the columns that it touches are
exempt, and all else must still agree:

- A padded row wins by argmax (`invalid_rows_*`, and `weighted` in the assigner).
- A row that touches no anchor takes an arbitrary one (`*_force`, `zeros_and_ties`).
- Bipartite results count valid rows only (`interior_invalid`).
"""

import functools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import Instances, ops
from tests.references import proto, tfod_cases, xyxy
from tests.samples import plain_iou, random_boxes


def on_matrix(matcher, similarity, valid, **settings):
    anchors = np.zeros((similarity.shape[1], 4))
    return np.asarray(matcher(similarity, anchors, valid, lambda rows, _: rows, **settings))


def argmax_settings(text):
    fields = proto(text)
    free = fields.get("ignore_thresholds", False)
    return dict(
        positive=0 if free else fields.get("matched_threshold", 0.5),
        negative=0 if free else fields.get("unmatched_threshold", 0.5),
        ignore_between=fields.get("negatives_lower_than_unmatched", True),
        force=fields.get("force_match_for_each_row", False),
    )


def sound_columns(similarity, valid, expected, settings):
    """False where a padded row has had a say, or a row was forced on an untouched anchor."""
    if len(valid) == 0:
        return np.ones(len(expected), bool)
    padded = ~valid[similarity.argmax(0)] & (similarity.max(0) >= settings["negative"])
    arbitrary = settings["force"] & (expected >= 0) & (similarity.max(1)[expected.clip(0)] == 0)
    return ~padded & ~arbitrary


@tfod_cases("matcher")
def test_argmax_agrees_with_tfod(case, arrays):
    similarity, valid, expected = arrays["similarity"], arrays["valid_rows"], arrays["match"]
    settings = argmax_settings(case["config"])
    match = on_matrix(ops.argmax_match, similarity, valid, **settings)
    sound = sound_columns(similarity, valid, expected, settings)
    assert sound.mean() > 0.5
    np.testing.assert_array_equal(match[sound], expected[sound])
    assert valid[match[match >= 0]].all()


@tfod_cases("bipartite_matcher")
def test_bipartite_agrees_with_tfod(case, arrays):
    similarity, valid, expected = arrays["similarity"], arrays["valid_rows"], arrays["match"].copy()
    for column in np.flatnonzero(expected >= 0):
        row = np.flatnonzero(valid)[expected[column]]
        expected[column] = row if similarity[row, column] > 0 else ops.NEGATIVE
    np.testing.assert_array_equal(on_matrix(ops.bipartite_match, similarity, valid), expected)


@tfod_cases("target_assigner")
def test_assigner_agrees_with_tfod(case, arrays):
    settings, weights, anchors = (
        argmax_settings(case["matcher"]),
        arrays["gt_weights"],
        xyxy(arrays["anchors"]),
    )
    truth = Instances(xyxy(arrays["gt_boxes"]), arrays["gt_labels"].argmax(1), weights > 0)
    matcher = functools.partial(ops.argmax_match, **settings)
    targets = ops.assign_targets(
        anchors, truth, weights, matcher=matcher, negative_weight=case["negative_class_weight"]
    )
    one_hot = np.eye(len(arrays["unmatched_class_label"]))[targets.labels]
    ours = dict(
        match=targets.match,
        cls_targets=np.where(
            targets.labels[:, None] >= 0, one_hot, arrays["unmatched_class_label"]
        ),
        cls_weights=np.broadcast_to(targets.class_weights[:, None], one_hot.shape),
        reg_targets=xyxy(ops.encode_boxes(targets.boxes, anchors)),
        reg_weights=targets.box_weights,
    )
    np.testing.assert_allclose(ops.pairwise_iou(truth.boxes, anchors), arrays["iou"], atol=1e-5)
    sound = sound_columns(arrays["iou"], truth.valid, arrays["match"], settings)
    assert sound.mean() > 0.5
    for name, values in ours.items():
        np.testing.assert_allclose(
            np.asarray(values)[sound], arrays[name][sound], rtol=1e-5, atol=1e-5, err_msg=name
        )


def crowd(seed):
    """More rows than one chunk holds, with padding among them."""
    rng = np.random.default_rng(seed)
    truth, anchors, valid = random_boxes(rng, 75, 150), random_boxes(rng, 120), rng.random(75) < 0.7
    return truth, anchors, valid, np.where(valid[:, None], plain_iou(truth, anchors), -1)


argmax = jax.jit(functools.partial(ops.argmax_match, positive=0.5, negative=0.25))
top_k = jax.jit(functools.partial(ops.top_k_match, k=3))
bipartite = jax.jit(functools.partial(ops.bipartite_match, positive=0.5))


@given(st.integers(0, 9999))
def test_argmax_equals_the_whole_matrix(seed):
    truth, anchors, valid, iou = crowd(seed)
    expected = np.select([iou.max(0) >= 0.5, iou.max(0) >= 0.25], [iou.argmax(0), -2], -1)
    for row in np.flatnonzero(iou.max(1) > 0)[::-1]:
        expected[iou[row].argmax()] = row
    np.testing.assert_array_equal(argmax(truth, anchors, valid), expected)


@given(st.integers(0, 9999))
def test_bipartite_equals_plain_greedy(seed):
    truth, anchors, valid, iou = crowd(seed)
    expected = np.where(iou.max(0) >= 0.5, iou.argmax(0), -1)
    while iou.max() > 0:
        row, column = np.unravel_index(iou.argmax(), iou.shape)
        expected[column], iou[row], iou[:, column] = row, -1, -1
    np.testing.assert_array_equal(bipartite(truth, anchors, valid), expected)


@given(st.integers(0, 9999))
def test_top_k_equals_the_whole_matrix(seed):
    rng = np.random.default_rng(seed)
    truth, anchors, valid, _ = crowd(seed)
    anchors += np.tile(rng.random((120, 2), np.float32), 2)  # Off whole pixels, so nothing ties.
    diou = np.asarray(ops.pairwise_iou(truth, anchors, "diou"))
    claims = valid[:, None] & (diou >= np.sort(diou)[:, [-3]]) & (plain_iou(truth, anchors) > 0)
    expected = np.where(claims.any(0), np.where(claims, diou, -2).argmax(0), -1)
    for row in np.flatnonzero(claims.any(1))[::-1]:
        expected[np.where(claims, diou, -2)[row].argmax()] = row
    np.testing.assert_array_equal(top_k(truth, anchors, valid), expected)


def test_top_k_centres_its_anchors_on_a_small_box():
    [anchors] = ops.multiscale_anchors(
        [(8, 8)], [8], (64, 64), scales_per_octave=1, aspect_ratios=(1,)
    )
    match = ops.top_k_match(
        np.array([[28.0, 20, 36, 28]]), anchors.reshape(-1, 4), np.array([True]), k=1
    )
    assert np.argwhere(match.reshape(8, 8) == 0).tolist() == [[2, 3], [2, 4], [3, 3], [3, 4]]


def test_an_ignore_region_is_neither_object_nor_background():
    anchors = np.array(
        [[0, 0, 10, 10], [50, 50, 60, 60], [40, 40, 90, 90], [86, 0, 96, 45]], np.float32
    )
    truth = Instances.of([[0, 0, 10, 10], [0, 0, 90, 90]], [3, 1], ignore=np.array([False, True]))
    batch = jax.tree.map(
        lambda *x: np.stack(x), truth, truth.replace(valid=np.array([True, False]))
    )
    targets = jax.jit(jax.vmap(ops.assign_targets, (None, 0)))(anchors, batch)
    assert targets.match.tolist() == [[0, -2, -2, -1], [0, -1, -1, -1]]
    assert targets.class_weights.tolist() == [[1, 0, 0, 1], [1, 1, 1, 1]]
    assert targets.labels[0].tolist() == [3, -1, -1, -1]


def test_a_small_ignore_region_excuses_the_anchor_that_it_would_match():
    anchors = np.array([[0, 0, 32, 32], [32, 0, 64, 32]], np.float32)
    truth = Instances.of([[40, 8, 50, 18]], [0], ignore=np.array([True]))
    assert ops.assign_targets(anchors, truth).match.tolist() == [-1, -2]


def test_memory_does_not_follow_boxes_times_anchors():
    shapes = np.zeros((512, 4), np.float32), np.zeros((243_000, 4), np.float32), np.ones(512, bool)
    assert argmax.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 100 * 2**20
