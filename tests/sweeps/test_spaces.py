import numpy as np
import pytest

from jaxdet import UserError, sweeps
from jaxdet.config_files import builtin_configs, load_config, load_sweep
from jaxdet.sweeps import trials
from tests.samples import write


def names(given, pinned=(), known=()):
    return [trial.name for trial in trials.listed(given, dict(pinned), known)]


def test_the_helpers_nest():
    pairs = sweeps.zipped({"a": (1, 2), "b": [3, 4]})
    assert sweeps.product(pairs, {"c": range(2)}) == [
        dict(a=a, b=a + 2, c=c) for a in (1, 2) for c in (0, 1)
    ]
    both = sweeps.product(sweeps.named(x={"a": 1}, y={"b": 2}), sweeps.named(z={}))
    assert both == [dict(name="x-z", a=1), dict(name="y-z", b=2)]


def test_random_draws_are_seeded_even_and_stay_as_the_sweep_grows():
    space = {
        "rate": sweeps.log_uniform(1e-4, 1),
        "k": sweeps.uniform(1, 3, whole=True),
        "c": ["a", "b"],
    }
    many, few = sweeps.random(space, 3000), sweeps.random({"rate": space["rate"]}, 5)
    assert [t["rate"] for t in many[:5]] == [t["rate"] for t in few]
    assert few != sweeps.random({"rate": space["rate"]}, 5, seed=1)
    for values in (np.log10([t["rate"] for t in many]) // 1, *([t[k] for t in many] for k in "kc")):
        counts = np.unique(values, return_counts=True)[1]
        assert counts[counts > 9].std() < 0.06 * counts.max()
    assert {type(t["k"]) for t in many} == {int}
    assert len({t["x"] for t in sweeps.random({"x": sweeps.uniform(0, 1)}, 50)}) > 45


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sweeps.zipped({"a": [1], "b": [1, 2]}), "one length"),
        (lambda: sweeps.product({"a": [1]}, {"a": [2]}), "swept twice"),
        (lambda: sweeps.product({"a": "sgd"}), "a list"),
        (lambda: sweeps.product({"a": []}), "one or more"),
        (lambda: sweeps.product({"a": sweeps.uniform(0, 1)}), "random and search"),
        (lambda: sweeps.product({k: range(100) for k in "abcdef"}), "10,000"),
        (lambda: sweeps.search([{"seed": 1}], 2), "a dictionary"),
        (lambda: sweeps.search({"seed": [1]}, 2.5), "whole number"),
        (lambda: sweeps.log_uniform(0, 1), "above 0"),
    ],
)
def test_a_wrong_space_is_explained(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_folders_say_what_differs():
    grid = {"model.neck.channels": [8], "model.head.channels": (8, 9), "seed": np.arange(1, 3)}
    assert names(sweeps.product(grid))[:2] == ["channels=8,seed=1", "channels=8,seed=2"]
    given = [
        {"model.neck.name": "fpn", "data": {"size": (64, 96)}},
        {"model.class_loss": dict(name="focal", gamma=1)},
    ]
    assert names(given) == ["neck.name=fpn,size=64_96", "class_loss=focal_gamma=1"]
    assert (
        names(sweeps.product(sweeps.named(a={"x": 1}, b={"x": 2}), {"seed": (0, 1)}))[1]
        == "a,seed=1"
    )


def test_no_value_makes_two_trials_share_a_folder_or_leave_the_sweep():
    values = ["../up", "/up", "up", "UP", "..", "", "x" * 999, "x" * 998, "results.csv", "猫" * 200]
    for field in "name", "data.path":
        made = names([{field: value} for value in values])
        assert len({name.casefold() for name in made} - {"results.csv"}) == len(values)
        assert all("/" not in n and not n.startswith(".") and len(n.encode()) < 120 for n in made)


def test_a_trial_keeps_its_folder_when_the_sweep_grows():
    known = trials.listed([{"a": 1, "b": 1}, {"a": 2, "b": 1}], {}, [])
    assert names(sweeps.product({"a": (1, 2), "b": (1, 2)}), known=known) == [
        "a=1",
        "a=1,b=2",
        "a=2",
        "a=2,b=2",
    ]


def test_the_command_line_overrules_a_swept_field():
    assert names(sweeps.product({"a": (1, 2), "seed": (0, 1)}), {"seed": "5"}) == ["a=1", "a=2"]


@pytest.mark.parametrize("name", builtin_configs())
def test_every_builtin_config_has_a_sweep_around_its_rate(name):
    rates = [trial["optimizer.learning_rate"] for trial in load_sweep(name, 99)]
    assert (len(rates), np.median(rates)) == (6, load_config(name).optimizer.learning_rate)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "defines no sweep"),
        ("def sweep(): return {'seed': [1, 2]}", "a dictionary for each trial"),
        ("def sweep():\n  yield {}\n  1 / 0", "line 3: ZeroDivisionError"),
    ],
)
def test_a_faulty_sweep(source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_sweep(write(tmp_path / "mine.py", source), 99)
