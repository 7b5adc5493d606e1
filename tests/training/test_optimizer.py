import jax
import numpy as np
import optax
import pytest

from jaxdet.training import optimizer
from tests.samples import tiny_ssd


def settings(steps, **fields):
    return tiny_ssd(train__steps=steps, **{f"optimizer__{k}": x for k, x in fields.items()})


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {0: 1 / 11, 10: 1, 55: 0.6, 100: 0.2}),
        ("linear", {5: 6 / 11, 10: 1, 40: 1 - 0.8 / 3, 100: 0.2}),
        ("steps", {49: 1, 50: 0.1, 79: 0.1, 80: 0.01}),
        ("constant", {10: 1, 99: 1}),
    ],
)
def test_schedules_are_shares_of_the_run(schedule, expected):
    rate = optimizer.schedule(
        settings(100, schedule=schedule, warmup=0.1, final_factor=0.2, drops=(0.5, 0.8))
    )
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop"])
@pytest.mark.parametrize("clip", [0, 2])
def test_updates_follow_the_textbook_rules(name, clip):
    fields = dict(learning_rate=0.1, momentum=0.8, square_decay=0.9, epsilon=0.01, weight_decay=0.3)
    transform = optimizer.build(
        settings(3, name=name, schedule="constant", warmup=0, clip_norm=clip, **fields)
    )

    def tree(x):
        return {"kernel": np.float32(x[:4].reshape(2, 2)), "bias": np.float32(x[4:])}

    rng, decays = np.random.default_rng(0), 0.3 * np.array([1, 1, 1, 1, 0, 0])
    w, m, v = rng.normal(size=6), 0, 0
    params = tree(w)
    state = transform.init(params)
    for t in (1, 2, 3):
        g = 3 * rng.normal(size=6)
        updates, state = transform.update(tree(g), state, params)
        params = optax.apply_updates(params, updates)
        g = g * min(1, clip / np.linalg.norm(g)) if clip else g
        g, decoupled = (g, decays * w) if name == "adamw" else (g + decays * w, 0)
        if name.startswith("adam"):
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
            w = w - 0.1 * (m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 0.01) + decoupled)
        else:
            v = 0.9 * v + 0.1 * g**2
            m = 0.8 * m + (g if name == "sgd" else g / (np.sqrt(v) + 0.01))
            w = w - 0.1 * m
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), params, tree(w))


def test_darknets_policies_that_have_no_recorded_values():
    def rates(seed=0, **policy):
        config = settings(200, schedule="darknet", policy=policy)
        config.seed = seed
        return jax.jit(jax.vmap(optimizer.schedule(config)))(np.arange(200))

    cycles = rates(kind="sgdr", sgdr_cycle=20, floor=0.2)
    np.testing.assert_allclose(
        cycles[np.array([10, 20, 40, 60, 100]) - 1], [0.6, 0.2] * 2 + [0.6], 1e-5
    )
    drawn = rates(kind="random", power=2)
    assert drawn.mean() == pytest.approx(1 / 3, abs=0.05)
    assert (drawn != rates(1, kind="random", power=2)).all()
