import jax
import numpy as np
import pytest

from jaxdet import detectors
from jaxdet.errors import UserError
from jaxdet.nets import rules
from jaxdet.structs import Detector
from tests.samples import tiny_ssd

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("section", "shape", "deviation", "reach"),
    [
        (dict(name="normal", stddev=0.03, truncated=True), (3, 3, 40, 50), 0.03 * 0.8796, 0.06),
        (dict(name="normal", stddev=0.01), (3, 3, 40, 50), 0.01, 0.06),
        (dict(name="variance_scaling"), (3, 3, 40, 50), (2 / 360) ** 0.5, 0.17),
        (dict(name="variance_scaling"), (3, 3, 1, 2000), (2 / 18000) ** 0.5, 0.024),
        (dict(name="variance_scaling", mode="fan_avg", uniform=True), (100, 300), 0.1, 0.1733),
    ],
)
def test_initial_values(section, shape, deviation, reach):
    values = np.asarray(rules.INITIALIZERS.bind(section | dict(of=""))(KEY, shape))
    assert values.shape == shape
    assert values.std() == pytest.approx(deviation, rel=0.02)
    assert abs(values).max() <= reach


def test_the_first_rule_that_matches_counts():
    params = dict(a=dict(kernel=np.full(2, 3.0), bias=np.full(2, -1.0)), b=dict(kernel=np.ones(4)))
    bare = Detector(lambda *_: dict(params=params), None, lambda *_, **__: ({}, {}), None)
    config = tiny_ssd(train__l2="b=0,*kernel=0.1", train__l1="*bias=0.5")
    config.init.rules = [dict(name="constant", of=of, value=x) for of, x in (("a/k*", 7), ("a", 8))]
    terms, _ = rules.with_penalties(bare, config.train).loss(params=params)
    assert terms["regularization"] == pytest.approx(0.1 / 2 * 18 + 0.5 * 2)
    drawn = rules.with_initializers(bare, config.init.rules).init(KEY, None)["params"]
    assert [x[0] for x in jax.tree.leaves(drawn)] == [8, 7, 1]


def test_a_pattern_that_matches_nothing_stops():
    config = tiny_ssd(init__rules=(dict(name="constant", of="hed"),))
    with pytest.raises(UserError, match=r"init\.rules: 'hed' matches no variable.*'head'"):
        jax.eval_shape(detectors.build(config, 2).init, KEY, np.zeros((1, 64, 64, 3), "u1"))
