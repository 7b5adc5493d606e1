import jax
import numpy as np
import pytest

from jaxdet import ops
from tests.references import proto, tfod_cases, xyxy


@tfod_cases("losses")
def test_losses_agree_with_tfod(case, arrays):
    kind, fields = case["config"].split()[0], proto(case["config"])
    targets, weights, delta = arrays["targets"], arrays["weights"], fields.get("delta", 1.0)
    each = targets[..., None]  # The TF API leaves the sigmoid losses unsummed.

    def loss(x):
        if kind == "weighted_smooth_l1":
            return weights * delta * ops.smooth_l1_loss(x, targets, beta=delta)
        if kind == "weighted_softmax":
            return weights.mean(-1) * ops.softmax_loss(
                x, targets, temperature=fields.get("logit_scale", 1)
            )
        if kind == "weighted_sigmoid":
            return weights * ops.sigmoid_loss(x[..., None], each)
        return weights * ops.focal_loss(
            x[..., None], each, alpha=fields.get("alpha"), gamma=fields.get("gamma", 2)
        )

    np.testing.assert_allclose(loss(arrays["predictions"]), arrays["loss"], rtol=1e-5, atol=1e-5)
    gradient = jax.grad(lambda x: loss(x).sum())(arrays["predictions"])
    np.testing.assert_allclose(gradient, arrays["grad"], rtol=1e-5, atol=1e-5)


def test_quality_focal_loss_is_least_at_a_soft_target():
    logits = np.linspace(-3, 3, 601, dtype=np.float32)[:, None]
    best = logits[ops.quality_focal_loss(logits, np.full_like(logits, 0.7)).argmin()]
    assert jax.nn.sigmoid(best) == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_saturated_logits_have_finite_gradients(gamma):
    logits, targets = np.array([200.0, -200, 200, -200]), np.array([1.0, 0, 0, 1])
    for loss in ops.focal_loss, ops.quality_focal_loss:
        assert np.isfinite(jax.grad(loss)(logits, targets, gamma=gamma)).all()


def test_beta_zero_is_l1():
    assert ops.smooth_l1_loss(np.array([0.5, -2]), np.zeros(2), beta=0) == 2.5


@tfod_cases("hard_example_miner")
def test_miner_agrees_with_tfod(case, arrays):
    fields, by_class, by_box = proto(case["config"]), arrays["cls_losses"], arrays["loc_losses"]
    both = case["classification_weight"] * by_class + case["localization_weight"] * by_box
    losses = dict(CLASSIFICATION=by_class, LOCALIZATION=by_box, BOTH=both)[
        fields.get("loss_type", "BOTH")
    ]

    def mine(*image):
        return ops.mine_hard_examples(
            *image,
            negatives_per_positive=fields.get("max_negatives_per_positive") or None,
            min_negatives=fields.get("min_negatives_per_image", 0),
            max_examples=fields.get("num_hard_examples", 64),
            iou_threshold=fields.get("iou_threshold", 0.7),
        )

    selected = jax.vmap(mine)(losses, arrays["match"], xyxy(arrays["decoded_boxes"]))
    np.testing.assert_array_equal(selected, arrays["selected"])
    np.testing.assert_allclose((by_class * selected).sum(), arrays["cls_loss"], rtol=1e-5)
    np.testing.assert_allclose((by_box * selected).sum(), arrays["loc_loss"], rtol=1e-5)


def test_miner_keeps_positives_and_the_hardest_negatives():
    losses, match = np.array([0.1, 5, 1, 4, 2, 3]), np.array([0, -1, -1, -1, -1, -1])
    assert ops.mine_hard_examples(losses, match).tolist() == [1, 1, 0, 1, 0, 1]
    assert ops.mine_hard_examples(losses, np.full(6, -1), min_negatives=1).tolist() == [
        0,
        1,
        0,
        0,
        0,
        0,
    ]


def test_the_softmax_loss_of_column_numbers_is_that_of_their_rows():
    rng = np.random.default_rng(0)
    logits, columns = 30 * rng.standard_normal((4, 9, 5), np.float32), rng.integers(0, 5, (4, 9))

    @jax.jit
    def with_derivatives(targets):
        def losses(x):
            return ops.softmax_loss(x, targets, temperature=2)

        return *jax.jvp(losses, [logits], [logits**2]), jax.grad(lambda x: losses(x).std())(logits)

    both = with_derivatives(columns), with_derivatives(np.eye(5, dtype=np.float32)[columns])
    for ours, theirs in zip(*both, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())
