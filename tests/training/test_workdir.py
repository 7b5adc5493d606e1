import json
import shutil

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet import UserError
from jaxdet.training.workdir import FORMAT_VERSION
from tests.references import GOLDEN
from tests.samples import contents, run, write

pytestmark = pytest.mark.unoptimised


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(GOLDEN / f"workdirs/v{FORMAT_VERSION}/run", tmp_path / "moved")


def edit(workdir, change):
    fields = json.loads((workdir / "config.json").read_text())
    change(fields)
    (workdir / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize(
    ("ending", "data"),
    [
        ("", "blocks"),
        ("_yolo", "blocks"),
        pytest.param("_quantized", "blocks", marks=pytest.mark.slow),
        pytest.param("_mask_rcnn", "outlined", marks=pytest.mark.slow),
    ],
)
def test_every_released_format_opens_and_resumes(version, ending, data, request, tmp_path):
    stored, blocks = GOLDEN / f"workdirs/v{version}{ending}", request.getfixturevalue(data)
    workdir = shutil.copytree(stored / "run", tmp_path / "moved")
    before, expected = contents(workdir), np.load(stored / "expected.npz")
    model = jaxdet.load(workdir)
    [found] = model.predict([expected["image"]], threshold=0.3)
    assert model.class_names == (("red", "blue") if data == "outlined" else ("blue", "red"))
    assert found.labels.tolist() == expected["labels"].tolist()
    if "masks" in expected:
        np.testing.assert_allclose(found.masks, expected["masks"], atol=0.1)
    coarse = ending == "_quantized"  # Another processor may round a value to the next level.
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=1 if coarse else 1e-2)
    np.testing.assert_allclose(found.scores, expected["scores"], atol=0.03 if coarse else 1e-4)
    assert contents(workdir) == before

    config, history = model.config, (workdir / "metrics.jsonl").read_text()
    config.data.path, config.train.steps = str(blocks), model.step + 2
    jaxdet.train(config, workdir)
    metrics = (workdir / "metrics.jsonl").read_text()
    assert metrics.startswith(history)
    assert json.loads(metrics.splitlines()[-1])["step"] == model.step + 2
    assert json.loads(metrics.splitlines()[-1])["train/AP50"] > 0.9


def test_a_run_older_than_a_field_resumes(workdir, blocks):
    edit(workdir, lambda fields: fields["model"]["nms"].pop("soft_sigma"))
    config = jaxdet.load(workdir).config
    config.data.path = str(blocks)
    assert jaxdet.train(config, workdir).config.data.path == str(blocks)


def test_a_checkpoint_that_names_gpus_opens_without_them(workdir):
    """Releases before 0.7 stored each array's devices."""
    expected, gpu = jaxdet.load(workdir).variables, dict(sharding_type="SingleDeviceSharding")
    for path in workdir.glob("checkpoints/*/*/_sharding"):
        names = json.loads(path.read_text())
        write(path, json.dumps(dict.fromkeys(names, json.dumps(gpu | dict(device_str="cuda:7")))))
    jax.tree.map(np.testing.assert_array_equal, jaxdet.load(workdir).variables, expected)
    assert jaxdet.probe.state(workdir).step == 200


def test_a_newer_format_is_refused(workdir):
    edit(workdir, lambda fields: fields.update(format_version=99))
    with pytest.raises(UserError, match="format 99"):
        jaxdet.load(workdir)


def test_a_damaged_checkpoint_is_a_clear_error(workdir):
    for path in workdir.glob("checkpoints/*/average/**/d/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Cannot read a checkpoint"):
        jaxdet.load(workdir)


def test_weights_that_do_not_fit_are_refused(workdir):
    with pytest.raises(UserError, match=r"do not fit.*\n.*head"):
        jaxdet.load(workdir, overrides={"model.head.channels": 12})


PLACES = {
    "detector": lambda fields, name: fields["model"].update(name=f"{name}:"),
    "part": lambda fields, name: fields["data"].update(augment=[{"name": f"{name}.same"}]),
    "bare name": lambda fields, name: fields["data"].update(augment=f"{name}.same"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["trust_code", "config"])
def test_code_that_a_workdir_names_needs_trust(place, way, workdir, tmp_path, monkeypatch):
    name, mark = f"mine_{place[:4]}_{way}", tmp_path / "imported"
    source = (
        f"from jaxdet.detectors.ssd import ModelSettings, build\nopen({str(mark)!r}, 'w').close()\n"
    )
    write(tmp_path / f"{name}.py", source + "def same(example, rng): return example\n")
    monkeypatch.syspath_prepend(tmp_path)
    edit(workdir, lambda fields: PLACES[place](fields, name))
    for vouching in ([], ["--config=ssd"]):
        status, _, errors = run("eval", f"--workdir={workdir}", *vouching)
        assert (status, "--trust_code" in errors, mark.exists()) == (2, True, False)
    fields = json.loads((workdir / "config.json").read_text())
    del fields["format_version"]
    assert jaxdet.load(workdir, **{way: fields if way == "config" else True}).step > 0
    assert mark.exists()
