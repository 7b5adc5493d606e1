import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxdet import UserError
from jaxdet.nets import pretrained
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.layers import Style
from tests.golden.timm import record
from tests.references import GOLDEN


def load(name, source, maps=("c5",)):
    backbone = BACKBONES.bind(BACKBONES.complete(name))(Style())
    shapes = jax.eval_shape(lambda: backbone.init(jax.random.key(0), record.image(), maps, False))
    blank = {
        kind: {"backbone": jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), tree)}
        for kind, tree in shapes.items()
    }
    loaded = pretrained.load_backbone(backbone, blank, str(source))
    return backbone, {kind: tree["backbone"] for kind, tree in loaded.items()}


def recorded_maps(name, kind):
    with np.load(GOLDEN / f"timm/{name}.npz") as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(kind)}


def features(backbone, variables, names):
    maps = jax.jit(lambda v: backbone.apply(v, record.image(), names, False))(variables)
    assert all(m.values.shape[1] * m.stride == 64 for m in maps)
    return [m.values[record.SAMPLE] for m in maps]


def seeded_file(name, folder):
    shapes = json.loads(np.load(GOLDEN / f"timm/{name}.npz")["shapes"].item())
    safetensors.numpy.save_file(record.seeded_weights(shapes), folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.reference
@pytest.mark.parametrize("name", record.NAMES)
def test_features_agree_with_timm_on_seeded_weights(name, tmp_path):
    expected = recorded_maps(name, "seeded")
    ours = features(*load(name, seeded_file(name, tmp_path), [*expected]), [*expected])
    for found, wanted in zip(ours, expected.values(), strict=True):
        assert wanted.std() > 1e-2
        np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.parametrize("name", record.PRETRAINED)
def test_features_agree_with_timm_on_imagenet_weights(name):
    expected = recorded_maps(name, "pretrained")
    try:
        loaded = load(name, f"timm/{record.NAMES[name]}")
    except UserError as error:
        if name == "resnet18" or "cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    for found, wanted in zip(features(*loaded, [*expected]), expected.values(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


def test_vgg_classifier_is_thinned_as_in_ssd():
    fc6, fc7 = np.arange(8 * 2 * 49).reshape(8, 2, 7, 7), np.arange(64).reshape(8, 8, 1, 1)
    arrays = {
        "pre_logits.fc1.weight": fc6,
        "pre_logits.fc2.weight": fc7,
        "pre_logits.fc2.bias": np.arange(8),
    }
    thin6, thin7, bias = pretrained._thin_vgg_classifier(arrays).values()
    assert (thin6.shape, thin6[1, 1, 2, 1]) == ((2, 2, 3, 3), fc6[4, 1, 6, 3])
    assert (thin7.ravel().tolist(), bias.tolist()) == ([0, 4, 32, 36], [0, 4])


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("mobilenet_v2", "resnet18", "is absent"),
        (dict(name="mobilenet_v2", width=0.5), "mobilenet_v2", r"is \(.*\), not \("),
        ("resnet18", "resnet34", "layer1.2 is extra"),
        ("small", "resnet18", "no ImageNet weights"),
    ],
)
def test_weights_of_another_network_are_refused(name, weights, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(name, seeded_file(weights, tmp_path))


def test_weights_for_another_normalisation_are_refused(tmp_path):
    seeded_file("mobilenet_v1", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.4, 0.4, 0.4]}}))
    with pytest.raises(UserError, match=r"Set model.backbone.mean to \(0.4, 0.4, 0.4\)"):
        load("mobilenet_v1", tmp_path)


def test_a_wrong_local_file_is_an_error_and_no_download(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained.huggingface_hub, "hf_hub_download", pytest.fail)
    with pytest.raises(UserError, match="no weights at"):
        load("resnet18", "weights/typo.safetensors")
    (tmp_path / "pickle.pth").write_bytes(b"PK\x03\x04 not safetensors")
    with pytest.raises(UserError, match="not a safetensors file"):
        load("resnet18", tmp_path / "pickle.pth")
