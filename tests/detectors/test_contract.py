"""What every detector must do. A module in `jaxdet/detectors` is found by its config's name."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxdet
from experiments.benchmarks.scaling import collectives
from jaxdet import detectors, probe
from jaxdet.config_files import override
from jaxdet.data import loader
from jaxdet.probe.pictures import assigned
from jaxdet.training import start
from jaxdet.training.optimizer import NUMBERS
from jaxdet.training.programs import signature
from jaxdet.training.saving import Saver
from jaxdet.training.step import initial_state, make_step
from tests.processes import Process
from tests.samples import TINY, flags

pytestmark = pytest.mark.tiny

# A detector stays on one worker, which then compiles each of its steps once.
NAMES = [
    pytest.param(name, marks=[pytest.mark.xdist_group(name), *marks])
    for name in detectors.builtin_names()
    for marks in [[pytest.mark.slow] if name != "ssd" else []]  # Two or three minutes each.
]


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def overrides(outlined):
    return TINY | {
        "data.path": str(outlined),
        "train.steps": 6,
        "train.checkpoint_every": 3,
        "train.ema": 0.9,
    }


def load_config(name, overrides):
    """A config that trains at several sizes does so at this size too."""
    config = jaxdet.load_config(name, overrides)
    if config.data.multiscale.factors:
        config.data.multiscale.factors = (1, 1.5)
    return config


class Parts:
    def __init__(self, name, overrides):
        dataset = jaxdet.open_dataset(overrides["data.path"])
        self.config = start.resolve(load_config(name, overrides), dataset, {"val": dataset})
        self.detector = detector = detectors.build(self.config, 2)
        self.variables = start.initial_variables(self.config, detector)
        self.batches = loader.train_batches(dataset, self.config)

        @jax.jit
        @functools.partial(jax.value_and_grad, has_aux=True)
        def objective(params, batch):
            context = dict(step=0, key=jax.random.key(0))
            variables = {**self.variables, "params": params}
            outputs, _ = detector.apply(
                variables, batch.images, batch.sizes, train=True, truth=batch.truth, **context
            )
            assert all(len(x) == len(batch.images) for x in jax.tree.leaves(outputs))
            terms, _ = detector.loss(outputs, batch.truth, params=params, **context)
            return sum(terms.values()), terms

        self.loss_and_gradients = functools.partial(objective, self.variables["params"])


@pytest.fixture(scope="module")
def parts(name, overrides):
    return Parts(name, overrides)


@pytest.fixture(scope="module")
def uninterrupted(name, overrides, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    jaxdet.train(load_config(name, overrides), workdir)
    return workdir


def with_junk_rows(batch, count):
    """Padding that looks like the real rows, placed before them."""
    junk = jax.tree.map(lambda x: x[::-1, :1].repeat(count, 1), batch.truth)
    junk = junk.replace(valid=np.zeros_like(junk.valid))
    return batch.replace(truth=jax.tree.map(lambda *x: np.concatenate(x, 1), junk, batch.truth))


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def test_no_objects_give_a_finite_loss_and_gradients(parts):
    batch = parts.batches[0]
    (loss, _), gradients = parts.loss_and_gradients(
        batch.replace(truth=jax.tree.map(np.zeros_like, batch.truth))
    )
    assert np.isfinite(loss)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    assert any(x.any() for x in jax.tree.leaves(gradients))


def test_padding_changes_nothing(parts):
    plain, padded = (
        parts.loss_and_gradients(b)
        for b in (parts.batches[0], with_junk_rows(parts.batches[0], 40))
    )
    assert all(term > 0 for term in plain[0][1].values())
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), plain, padded)


@pytest.mark.unoptimised
def test_one_compilation_per_padded_shape(parts):
    step, state = (
        make_step(parts.config, parts.detector),
        start.placed(parts.config, parts.variables),
    )
    batches = [parts.batches[index] for index in range(6)]
    sizes = {batch.images.shape for batch in batches}
    assert len(sizes) == (2 if parts.config.data.multiscale.factors else 1)
    for index, batch in enumerate(batches):  # Only the last is of a second size.
        state, _ = step(state, with_junk_rows(batch, 30) if index % 2 else batch)
    assert (state.step, step._cache_size()) == (6, 1 + len(sizes))


def test_it_overfits_and_scores_in_evaluation_mode(name, overrides, tmp_path):
    changes = {
        "train.steps": 150,
        "data.augment": (),
        "data.eval_splits": "train",
        "train.checkpoint_every": 500,
    }
    model = jaxdet.train(load_config(name, overrides | changes), tmp_path)
    dataset = jaxdet.open_dataset(overrides["data.path"])
    detections = {}
    scores = model.evaluate(dataset, detections.__setitem__).scores
    assert scores["AP50"] > 0.95
    assert scores["AP"] > 0.7
    # Evaluation hands the truth to the detector, for its loss. The detections must not use it.
    close = functools.partial(np.testing.assert_allclose, atol=1e-3)
    for index, blind in enumerate(model.predict([example.image for example in dataset])):
        jax.tree.map(close, detections[index], blind)
    assert blind.masks is None or scores["mask/AP"] > 0.7


@pytest.mark.slow
def test_eight_devices_give_the_loss_of_one_and_gather_nothing(
    name, overrides, uninterrupted, tmp_path
):
    sizes = (
        f"--config.data.multiscale.factors={load_config(name, overrides).data.multiscale.factors}"
    )
    line = f"--config={name}", f"--workdir={tmp_path}", *flags(overrides), sizes
    dump = (
        f"--xla_dump_to={tmp_path}/hlo --xla_dump_hlo_as_text --xla_dump_hlo_module_re=train_step"
    )
    with Process(*line, devices=8, XLA_FLAGS=dump, JAX_ENABLE_COMPILATION_CACHE="false") as process:
        assert "on 8 cpu" in process.succeed()[1]
    # Only sums cross between the devices: nothing gathers images, anchors or scores.
    programs = [path.read_text() for path in tmp_path.glob("hlo/*after_optimizations.txt")]
    assert {one.kind for text in programs for one in collectives(text)} == {"all-reduce"}
    one, eight = metrics(uninterrupted), metrics(tmp_path)
    assert eight[0]["train/loss"] == pytest.approx(one[0]["train/loss"], rel=1e-4)
    assert eight[-1]["train/loss"] == pytest.approx(one[-1]["train/loss"], rel=1e-2)
    # What eight devices saved opens on one, and scores the same there.
    losses = (
        jaxdet.load(tmp_path).evaluate(jaxdet.open_dataset(overrides["data.path"], "val")).losses
    )
    assert losses["loss"] == pytest.approx(eight[-1]["val/loss"], rel=1e-4)


def test_resumed_equals_uninterrupted_bit_for_bit(
    name, overrides, uninterrupted, tmp_path, monkeypatch
):
    config, save = load_config(name, overrides), Saver.save

    def stop_before_the_last_save(saver, checkpoint):
        if checkpoint.step == 6:
            raise KeyboardInterrupt
        save(saver, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", stop_before_the_last_save)
        with pytest.raises(KeyboardInterrupt):
            jaxdet.train(config, tmp_path)
    assert jaxdet.load(tmp_path).step == 3
    jaxdet.train(config, tmp_path)
    assert metrics(tmp_path) == metrics(uninterrupted)
    for ema in (0, 0.9):
        resumed, whole = (
            jaxdet.load(w, overrides={"train.ema": ema}) for w in (tmp_path, uninterrupted)
        )
        jax.tree.map(np.testing.assert_array_equal, resumed.variables, whole.variables)


def test_the_step_lowers_for_cuda_with_no_host_callback_and_holds_no_swept_number(
    parts, monkeypatch
):
    monkeypatch.setattr(jaxdet.devices, "is_host", lambda: False)

    def lowered(config):
        state = jax.eval_shape(functools.partial(initial_state, config), parts.variables)
        traced = make_step(config, detectors.build(config, 2)).trace(state, parts.batches[0])
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    other = override(parts.config, {"seed": 7} | {f"optimizer.{name}": 0.123 for name in NUMBERS})
    assert "callback" not in (text := lowered(parts.config))
    assert (signature(other), lowered(other) == text) == (signature(parts.config), True)


def test_it_exports_and_can_be_probed(overrides, uninterrupted, tmp_path):
    example = jaxdet.open_dataset(overrides["data.path"])[0]
    model = jaxdet.load(uninterrupted, overrides={"model.nms.score_threshold": 0.001})
    for kind in "onnx", "stablehlo":
        assert jaxdet.export(model, kind, tmp_path).agreement.same > 0
    assert probe.summary(model).loc["(all)", "FLOPs"] > 0
    item, anchors, match = assigned(model, example)
    assert set(match[match >= 0].tolist()) == {0, 1}
    assert (jaxdet.ops.iou(anchors[match >= 0], item.truth.boxes[match[match >= 0]]) > 0).all()
    assert probe.matches(model, example).startswith(b"\x89PNG")
