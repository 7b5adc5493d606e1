import functools

import jax
import numpy as np
import pytest

from jaxdet import ops
from tests.samples import plain_iou, random_boxes


def plain_proposals(boxes, logits, per_map, top_k, count, threshold):
    kept = []
    for rows in np.split(np.arange(len(boxes)), np.cumsum(per_map)[:-1]):
        own = []
        for row in rows[np.argsort(-logits[rows])][:top_k]:
            solid = (boxes[row, 2:] > boxes[row, :2]).all()
            if solid and (plain_iou(boxes[[row]], boxes[own]) <= threshold).all():
                own.append(row)
        kept += own
    return sorted(kept, key=lambda row: -logits[row])[:count]


@pytest.mark.parametrize(("top_k", "count"), [(50, 30), (1000, 1000), (5, 100)])
def test_proposals_equal_the_plain_algorithm(top_k, count):
    rng, per_map = np.random.default_rng(0), [300, 80, 7]
    anchors, logits = random_boxes(rng, 387), rng.normal(size=387).astype(np.float32)
    propose = functools.partial(
        ops.propose, per_map=per_map, top_k=top_k, count=count, iou_threshold=0.41
    )
    found = jax.jit(propose)(np.zeros((387, 4)), logits, anchors, np.array([0.0, 0, 90, 70]))
    clipped = anchors.clip(0, [90, 70, 90, 70])
    rows = plain_proposals(clipped, logits, per_map, top_k, count, 0.41)
    assert found.valid.tolist() == [i < len(rows) for i in range(len(found.valid))]
    np.testing.assert_allclose(found.boxes[: len(rows)], clipped[rows], atol=1e-4)
    np.testing.assert_allclose(found.scores[: len(rows)], jax.nn.sigmoid(logits[rows]), atol=1e-6)


@pytest.mark.parametrize(
    ("kinds", "taken"),
    [
        ((30, 60, 10), (4, 12)),
        ((2, 88, 10), (2, 14)),
        ((30, 3, 67), (4, 3)),  # More positives do not make up for too few negatives.
        ((0, 0, 100), (0, 0)),
        ((1, 2, 1), (1, 2)),
    ],
)
def test_a_balanced_sample_keeps_its_shares_and_favours_no_row(kinds, taken):
    match = np.random.default_rng(0).permutation(np.repeat([5, ops.NEGATIVE, ops.IGNORED], kinds))
    sample = functools.partial(ops.balanced_sample, match=match, count=16, positive_share=0.25)
    rows, valid = jax.device_get(jax.vmap(sample)(jax.random.split(jax.random.key(0), 2000)))
    assert (valid == (np.arange(min(16, len(match))) < sum(taken))).all()
    rows = rows[:, : sum(taken)]
    assert (match[rows] == np.repeat([5, ops.NEGATIVE], taken)).all()
    assert all(len(set(own)) == len(own) for own in rows)
    shares = [
        (match == k) * n / max(1, (match == k).sum()) for k, n in zip((5, -1), taken, strict=True)
    ]
    np.testing.assert_allclose(
        np.bincount(rows.ravel(), minlength=len(match)) / 2000, sum(shares), atol=0.04
    )


def test_ties_force_every_best_anchor_of_a_row():
    rng = np.random.default_rng(0)
    truth, valid = random_boxes(rng, 40, largest=12), rng.random(40) < 0.8
    anchors = ops.rounded_anchors([(12, 12)], [8], (96, 96), sizes=((24,),))[0].reshape(-1, 4)
    iou = plain_iou(truth, anchors) * valid[:, None]
    forced = ((iou == iou.max(1, keepdims=True)) & (iou > 0)).any(0)
    assert forced.sum() > 2 * len(truth)
    expected = np.where(forced, iou.argmax(0), ops.NEGATIVE)
    assert ops.argmax_match(truth, anchors, valid, force="ties").tolist() == expected.tolist()


def test_keep_top_k_keeps_exactly_k_of_a_tie():
    scores = np.array([[0.5, 0.9, 0.5, 0.5], [0.1, 0.2, 0.4, 0.3]], np.float32)
    np.testing.assert_allclose(ops.keep_top_k(scores, 2), [[0.5, 0.9, 0, 0], [0, 0, 0.4, 0.3]])
    np.testing.assert_array_equal(ops.keep_top_k(scores, 9), scores)
