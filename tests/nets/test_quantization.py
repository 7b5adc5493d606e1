import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxdet
from jaxdet import detectors
from jaxdet.data import loader
from jaxdet.nets import layers
from jaxdet.nets.quantization import fake_quantize, is_range, quantize_kernels
from jaxdet.training import start
from jaxdet.training.step import make_step
from tests.references import GOLDEN
from tests.samples import TINY_RCNN, tiny_ssd, tiny_yolo

EIGHT_BITS = {"train.quantize.bits": 8, "train.quantize.delay": 2}


@pytest.mark.reference
@pytest.mark.parametrize(("name", "steps"), [("activations", 255), ("weights", 254)])
def test_rounding_and_its_gradient_are_tensorflows(name, steps):
    recorded = np.load(GOLDEN / "tfod/seeded/operations.npz")
    value_and_slope = jax.vmap(jax.value_and_grad(lambda x: fake_quantize(x, -1.3, 5.9, steps)))
    values, slopes = jax.jit(value_and_slope)(recorded["values"])
    np.testing.assert_allclose(values, recorded[name], atol=1e-6)
    np.testing.assert_array_equal(slopes, recorded[f"{name}_gradient"])


@pytest.fixture(scope="module")
def trained(blocks, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("quantised")
    jaxdet.train(tiny_ssd(blocks, **EIGHT_BITS, train__log_every=1), workdir)
    return workdir


@pytest.mark.xdist_group("quantised")
@pytest.mark.parametrize("per_channel", [True, False])
def test_a_folded_kernel_is_whole_multiples_of_a_step(trained, per_channel):
    model = jaxdet.load(trained, overrides={"train.quantize.per_channel": per_channel})
    rounded = quantize_kernels(model.variables, model.config)
    layer, stats = (rounded[kind]["backbone"]["down3"] for kind in ("params", "batch_stats"))
    factor = layer["norm"]["scale"] / np.sqrt(stats["norm"]["var"] + 1e-5)
    folded = np.asarray(layer["conv"]["kernel"] * factor)
    levels = folded / (abs(folded).max((0, 1, 2)) / 127 if per_channel else np.ptp(folded) / 254)
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)


@pytest.mark.xdist_group("quantised")
def test_every_convolution_of_a_loaded_model_reads_8_bits(trained, blocks, monkeypatch):
    counts, conv = [], layers.conv

    def counting(x, *rest):
        jax.debug.callback(lambda x: counts.append(len(np.unique(x))), x)
        return conv(x, *rest)

    monkeypatch.setattr(layers, "conv", counting)
    [found] = jaxdet.load(trained).predict([jaxdet.open_dataset(blocks, "val")[0].image])
    assert len(counts) == 6
    assert 1 < min(counts) <= max(counts) <= 256
    assert len(found.scores)


def test_training_is_in_float_until_the_delay(blocks):
    losses = []
    for fields in ({}, EIGHT_BITS):
        data = jaxdet.open_dataset(blocks)
        config = start.resolve(tiny_ssd(blocks, **fields), data, {})
        detector, batches = detectors.build(config, 2), loader.train_batches(data, config)
        state = start.placed(config, start.initial_variables(config, detector))
        step = make_step(config, detector)
        for i in range(3):
            state, metrics = step(state, batches[i])
            losses.append(float(metrics["loss"]))
    np.testing.assert_allclose(losses[3:5], losses[:2], rtol=1e-5)
    assert 1e-5 < abs(losses[5] / losses[2] - 1) < 0.1


@pytest.mark.parametrize("name", ["yolo", pytest.param("mask_rcnn", marks=pytest.mark.slow)])
def test_any_detector_learns_its_ranges(name, outlined):
    fields = EIGHT_BITS | {"model.style.remat": True, "train.frozen_norm": True}
    if name == "yolo":
        config = tiny_yolo(outlined, **fields)
    else:
        config = jaxdet.load_config(name, TINY_RCNN | fields | {"data.path": outlined})
    data = jaxdet.open_dataset(outlined)
    config = start.resolve(config, data, {})
    detector, batch = detectors.build(config, 2), loader.train_batches(data, config)[0]

    @jax.jit
    def ranges(key):
        moment = dict(train=True, step=jnp.int32(0), key=key, truth=batch.truth)
        variables = detector.init(key, batch.images[:1])
        return detector.apply(variables, batch.images, batch.sizes, **moment)[1]

    found = [x for path, x in flatten_dict(ranges(jax.random.key(0))).items() if is_range(path)]
    assert len(found) >= 4
    assert all(high > low for low, high in found)


@pytest.mark.slow
@pytest.mark.long
def test_eight_bits_cost_the_default_ssd_next_to_nothing(default_run, tmp_path):
    fields = {
        "train.quantize.bits": 8,
        "train.quantize.delay": 600,
        "train.quantize.per_channel": False,
    }
    models = jaxdet.load(default_run), jaxdet.train("ssd", tmp_path, overrides=fields)
    plain, rounded = (model.evaluate(jaxdet.open_dataset(split="val")) for model in models)
    assert 0.9 < plain.scores["AP50"] < rounded.scores["AP50"] + 0.02
