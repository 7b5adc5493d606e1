"""Files of weights and of names, as users bring them."""

import argparse
import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxdet
from jaxdet import UserError
from jaxdet.interop.state_dicts import read_state_dict
from jaxdet.interop.torchvision import column_names
from tests.golden.torchvision import record
from tests.references import recorded
from tests.samples import flags, run, write

pytestmark = pytest.mark.xdist_group("weights")

SMALL = {"data.size": (64, 96), "model.rpn.test_proposals": 8, "model.nms.max_detections": 4}


@pytest.fixture(scope="module")
def arrays():
    shapes = np.load(recorded("torchvision/faster_rcnn.npz"))["shapes"].item()
    return record.seeded_weights(json.loads(shapes))


@pytest.fixture(scope="module")
def weights(arrays, tmp_path_factory):
    safetensors.numpy.save_file(arrays, path := tmp_path_factory.mktemp("w") / "w.safetensors")
    yield path
    path.unlink()


@pytest.fixture
def names(tmp_path):
    return write(tmp_path / "names.txt", "red\r\ncat\r\nblue\r\n\r\nN/A\r\nN/A".encode("utf-16"))


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (
            "faster_rcnn:torchvision",
            {"model.head.width": 512},
            r"box_head.fc6.bias \(as params/head/dense0/bias\) is \(1024,\), not \(512,\)",
        ),
        ("mask_rcnn:torchvision", {}, r"(?s)params/mask/\S+ is absent.*faster_rcnn:torchvision"),
        ("ssd", {}, "do not fit the config"),
        ("faster_rcnn:resnet50_fpn", {}, "would give wrong boxes"),
    ],
)
def test_weights_that_do_not_fit_are_named(config, overrides, message, weights):
    with pytest.raises(UserError, match=message):
        jaxdet.load(config, weights=weights, overrides=overrides)


def test_unknown_and_misshapen_arrays_are_named(arrays, tmp_path):
    odd = {"roi_heads.box_head.fc6.weight": np.zeros((3, 5)), "keypoint.weight": np.zeros(2)}
    few = {name: x for name, x in arrays.items() if name.startswith("rpn")}
    safetensors.numpy.save_file(few | odd, path := tmp_path / "odd.safetensors")
    with pytest.raises(
        UserError, match=r"fc6.weight \S+ \S+ is \(5, 3\), not \(12544, 1024\)"
    ) as e:
        jaxdet.load("faster_rcnn:torchvision", weights=path)
    assert "keypoint.weight is (2,), not absent" in str(e.value)
    assert "jaxdet reads fasterrcnn_resnet50_fpn" in str(e.value)


@pytest.mark.slow
def test_predict_and_eval_take_a_config_and_weights(weights, names, blocks, tmp_path):
    model = "--config=faster_rcnn:torchvision", f"--weights={weights}", *flags(SMALL)
    files = f"--input={blocks}/JPEGImages/val0.png", f"--output={tmp_path}/out", "--threshold=0"
    status, _, err = run("predict", *model, *files)
    assert (status, "they are numbers" in err) == (0, True)
    numbered = json.loads((tmp_path / "out/detections.json").read_text())
    assert run("predict", *model, *files, f"--names={names}")[0] == 0
    named = json.loads((tmp_path / "out/detections.json").read_text())
    table = dict(zip("12345", ["red", "cat", "blue", "N/A 4", "N/A 5"], strict=True))
    assert [row | {"class": table[row["class"]]} for row in numbered] == named != []

    status, out, _ = run("eval", *model, f"--names={names}", f"--config.data.path={blocks}")
    assert (status, out.splitlines()[0]) == (0, "w.safetensors on 'val', 3 images")
    status, _, err = run("eval", *model, f"--json={weights}")
    assert (status, "own files" in err) == (2, True)


@pytest.mark.slow
def test_fine_tuning_keeps_known_classes_and_needs_the_file_only_once(
    arrays, names, outlined, tmp_path
):
    safetensors.numpy.save_file(arrays, path := tmp_path / "w.safetensors")
    overrides = SMALL | {"data.path": outlined, "init.checkpoint": path, "model.roi.samples": 8}
    overrides |= {"train.steps": 1, "optimizer.learning_rate": 0}
    command = "--config=mask_rcnn:torchvision", f"--workdir={tmp_path}/run", f"--names={names}"
    status, _, err = run(*command, *flags(overrides))
    assert status == 0, err
    assert ["mask", "0", "0", "12", "0"] in [line.split() for line in err.splitlines()]
    model = jaxdet.load(tmp_path / "run")
    assert model.class_names == ("red", "blue")
    stored = arrays["roi_heads.box_predictor.cls_score.weight"]
    np.testing.assert_array_equal(
        model.variables["params"]["head"]["class"]["kernel"], stored[[0, 1, 3]].T
    )
    path.unlink()
    assert run(*command, *flags(overrides | {"train.steps": 2}))[0] == 0


def test_fine_tuning_another_backbone_stops(weights, blocks, tmp_path):
    overrides = {"data.path": blocks, "init.checkpoint": weights, "model.backbone": "resnet18"}
    status, _, err = run("--config=faster_rcnn", f"--workdir={tmp_path}/run", *flags(overrides))
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert "do not fit the config" in err


def test_names_with_or_without_the_background(tmp_path):
    for text in "a\nb\n", "__background__\na\nb\n":
        assert column_names(3, write(tmp_path / "n.txt", text)) == ("__background__", "a", "b")
    for text in "a\n", "background\na\n", "a\nb\nc\nd", "":
        with pytest.raises(UserError, match="2 classes and a background"):
            column_names(3, write(tmp_path / "n.txt", text))
    assert column_names(1, write(tmp_path / "n.txt", "cell")) == ("cell",)
    coco = column_names(91, "")
    assert (len(set(coco)), coco[1], coco[18], coco[90]) == (91, "person", "dog", "toothbrush")


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_any_precision_and_wrapper_is_read(dtype, tmp_path):
    stored = {"module._orig_mod.rpn.weight": np.array([0.5, -3], dtype)}
    safetensors.numpy.save_file(stored, path := tmp_path / "W.SafeTensors")
    [(name, array)] = read_state_dict(path).items()
    assert (name, array.dtype, array.tolist()) == ("rpn.weight", np.float32, [0.5, -3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.safetensors", None, "There is no file"),
        ("w.safetensors", b"", "damaged"),
        ("w.safetensors", safetensors.numpy.save({"a": np.ones(99)})[:-9], "damaged"),
        ("w.safetensors", safetensors.numpy.save({"a": np.array([np.nan])}), "a is not finite"),
        ("w.safetensors", safetensors.numpy.save({"conv1.weight": np.ones(2)}), "init.backbone"),
        ("w.onnx", b"x", "not a file of weights"),
        ("w.pth", b"x", r"jaxdet\[torch\]"),
    ],
    ids=range(7),
)
def test_a_wrong_file_is_a_clear_error(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = tmp_path / name if content is None else write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        jaxdet.load("ssd:torchvision", weights=path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.torch
def test_pth_files_give_their_weights_and_run_no_code(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "w.pth"
    state = {"rpn.weight": torch.tensor([[1.0, 2]], dtype=torch.bfloat16)}
    for content in state, dict(model=state, epoch=3, args=argparse.Namespace(lr=0.1)):
        for zipped in True, False:  # The published files are in the older form.
            torch.save(content, path, _use_new_zipfile_serialization=zipped)
            assert {k: x.tolist() for k, x in read_state_dict(path).items()} == {
                "rpn.weight": [[1, 2]]
            }
    torch.save(state | {"trap": Trap(tmp_path / "sprung")}, path)
    with pytest.raises(UserError, match="could run code"):
        read_state_dict(path)
    assert not (tmp_path / "sprung").exists()
    torch.save(state, path)
    with pytest.raises(UserError, match="damaged"):
        read_state_dict(write(path, path.read_bytes()[:200]))
