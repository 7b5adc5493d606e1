import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdet import ops
from jaxdet.ops import platforms, ranking

SEEDS = st.integers(0, 9999)
top_k = jax.jit(ranking.top_k, static_argnums=1)
argmax = jax.jit(ranking.argmax)


def tied(rng, shape):
    """Of both signs, with few distinct values, and sometimes with nearly all at -inf."""
    values = rng.integers(-9, 9, shape) * rng.choice([1e-3, 1, 1e9])
    return np.where(rng.random(shape) < rng.choice([0, 0.999]), -np.inf, values).astype(np.float32)


def ranks(values):
    return np.argsort(np.argsort(-values, -1, kind="stable"), -1)


@pytest.fixture(params=["cpu", "gpu"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(platforms, "choose", lambda *forms: forms[request.param == "gpu"]())


@given(SEEDS, st.sampled_from([(5, 5), (300, 7), (5003, 9)]))
def test_top_k_and_argmax_are_the_start_of_a_stable_sort(seed, shape):
    (count, k), rng = shape, np.random.default_rng(seed)
    order = np.argsort(-(values := tied(rng, count)), kind="stable")
    best, places = top_k(values, k)
    assert (places.tolist(), best.tolist()) == (order[:k].tolist(), values[order[:k]].tolist())
    assert argmax(values) == order[0]


def test_a_slice_of_the_top_k_does_not_make_a_cpu_sort_the_row():
    with jax.default_device("cpu"):
        both = jax.jit(lambda x: (places := ranking.top_k(x, 64)[1])[-1] + places.sum())
        assert " sort(" not in both.lower(np.zeros(999, np.float32)).compile().as_text()


@pytest.mark.usefixtures("either_form")
def test_keep_top_k_keeps_the_best_above_the_floor():
    rng = np.random.default_rng(0)
    scores = np.float32(rng.integers(0, 20, (3, 6, 50)) * rng.random((3, 6, 1)))
    kept = jax.jit(jax.vmap(lambda rows: ops.keep_top_k(rows, 9, floor=8)))(scores)
    assert len({*((scores > 8).sum(-1) > 9).flat}) == 2
    np.testing.assert_array_equal(kept, scores * ((ranks(scores) < 9) & (scores > 8)))


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("limit", [None, 25])
def test_mining_equals_a_walk_down_the_sorted_losses(limit):
    rng = np.random.default_rng(0)
    losses = np.stack([tied(rng, 60).clip(-1e12) for _ in range(40)])
    match = np.where(
        rng.random((40, 60)) < rng.random((40, 1)) / 2, 0, rng.choice([-1, -1, -2], 60)
    )
    settings = dict(negatives_per_positive=2.5, min_negatives=2, max_examples=limit)
    chosen = jax.jit(jax.vmap(lambda *rows: ops.mine_hard_examples(*rows, **settings)))
    for own, kinds, ours in zip(losses, match, np.asarray(chosen(losses, match)), strict=True):
        order = np.argsort(-own, kind="stable")[:limit]
        quota = max(2, 2.5 * (kinds[order] >= 0).sum())
        expected = order[(kinds[order] >= 0) | (np.cumsum(kinds[order] == -1) <= quota)]
        assert np.flatnonzero(ours).tolist() == sorted(expected)


def test_nothing_to_rank():
    for shape, k in [((2, 3), 0), ((2, 0), 1), ((0, 3), 1)]:
        np.testing.assert_array_equal(ops.keep_top_k(np.ones(shape), k), np.zeros(shape))
    assert ops.keep_top_k(np.array([1, 3, 2]), 1).dtype == np.int32
    assert ops.balanced_sample(jax.random.key(0), np.zeros(0, int))[1].shape == (0,)
