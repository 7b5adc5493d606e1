import json
import subprocess
import sys

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from jax import lax
from onnx import helper

import jaxdet
from jaxdet import UserError, ops
from jaxdet.interop.portable import agreement, onnx_file
from jaxdet.interop.portable.onnx_graph import OPSET, Graph
from tests.references import GOLDEN, ROOT
from tests.samples import contents, random_boxes, run, write

TRAINED = GOLDEN / "workdirs/v1/run"
EXPECTED = np.load(GOLDEN / "workdirs/v1/expected.npz")

OPERATIONS = {
    "take": lambda x, i: [x.at[i].get(mode=mode) for mode in ("fill", "clip")],
    "take along": lambda x, i: jnp.take_along_axis(x, i[:, None, None] % 5, 1),
    "take two axes": lambda x, i: x[i % 4, :, i % 3],
    "windows": lambda x, i: jax.vmap(lambda a, k: lax.dynamic_slice(a, (k, 1), (2, 3)))(x, i),
    "slice and update": lambda x, i: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, i[:3], (2, 5, 3)), i[1:]
    ),
    "put": lambda x, i: [x.at[i].set(1.0, mode="drop"), x.at[:, i].add(x[:, :4], mode="drop")],
    "put in each": lambda x, i: jax.vmap(lambda a, k: a.at[k, 2].max(3.0, mode="drop"))(x, i),
    "sort": lambda x, i: [jnp.lexsort((x[0].round(), x[1] > 0)), jnp.sort(x, 1), *lax.top_k(x, 2)],
    "pad": lambda x, i: lax.pad(x, 7.0, [(1, -1, 0), (-1, 2, 2), (0, 0, 1)]),
    "products": lambda x, i: jnp.einsum("abc,cda->bad", x, x.T),
    "transposed convolution": lambda x, i: lax.conv_transpose(
        x[None], x[:3, :2, :, None], (2, 2), "SAME"
    ),
    "pools": lambda x, i: [
        lax.reduce_window(x[None], v, f, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")
        for v, f in [(0.0, lax.add), (-jnp.inf, lax.max)]
    ],
    "scan": lambda x, i: lax.scan(lambda c, r: (c / 2 + r, c.max()), x[0], x, reverse=True),
    "loops of unequal length": lambda x, i: jax.vmap(
        lambda k: lax.while_loop(lambda n: n < 9, lambda n: n + 4, k)
    )(i),
    "branches": lambda x, i: lax.switch(i[0], [jnp.sin, jnp.tanh, jax.nn.gelu], x),
    "whole numbers": lambda x, i: [
        i // 3,
        i % 3,
        i & 6,
        i.cumsum(),
        (i != 1).all(),
        jnp.where(i > 0, i > 2, i < 0),
    ],
    "arithmetic": lambda x, i: [
        x**3,
        x**-2,
        jax.nn.mish(x),
        jax.nn.softmax(x),
        jnp.isfinite(1 / x.round()),
        x[::-1, :, ::2],
    ],
    "nothing but minus infinity": lambda x, i: jnp.where(x > 9, x, -jnp.inf).max(1),
    "NMS": lambda x, i: ops.nms(
        jnp.asarray(random_boxes(np.random.default_rng(0), 120, 30)), x.ravel(), 0.3, 40
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_onnxruntime_computes_what_jax_does(name):
    inputs = (
        np.random.default_rng(0).normal(size=(4, 5, 6)).astype(np.float32),
        np.int32([2, -1, 7, 0]),
    )
    function, graph = OPERATIONS[name], Graph()
    body = graph.closed([*map(jax.typeof, inputs)], lambda *names: graph.call(function, *names))
    model = helper.make_model_gen_version(body, opset_imports=[helper.make_opsetid("", OPSET)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ours = session.run(None, {given.name: x for given, x in zip(body.input, inputs, strict=True)})
    with jax.default_device("cpu"):  # A GPU's deterministic scatter does not drop what it should.
        theirs = jax.tree.leaves(jax.jit(function)(*inputs))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)


def test_an_operation_that_is_not_translated_is_named():
    graph = Graph()
    with pytest.raises(UserError, match="'cummax'"):
        graph.closed([jax.typeof(np.float32([1, 2]))], lambda x: graph.call(lax.cummax, x))


def export(kind, output, *more):
    return run("export", f"--workdir={TRAINED}", f"--format={kind}", f"--output={output}", *more)


def assert_expected(found, scale):
    count = len(EXPECTED["scores"])
    assert found["labels"][-1, :count].tolist() == EXPECTED["labels"].tolist()
    np.testing.assert_allclose(found["scores"][-1, :count], EXPECTED["scores"], atol=1e-4)
    np.testing.assert_allclose(found["boxes"][-1, :count] * scale, EXPECTED["boxes"], atol=0.01)


@pytest.mark.parametrize("kind", ["stablehlo", "onnx"])
def test_an_export_takes_any_batch_and_names_no_folder(kind, tmp_path, capfd):
    status, out, said = export(kind, tmp_path)
    content = (tmp_path / f"model.{kind}").read_bytes()
    assert (status, f"model.{kind}" in out, "are the model's" in said) == (0, True, True)
    assert "onnxruntime" not in capfd.readouterr().err  # It has nothing to warn of.
    assert str(ROOT).encode() not in content
    if kind == "onnx":
        names = json.loads(
            onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map["class_names"]
        )
    else:
        names = json.loads((tmp_path / "model.stablehlo.json").read_text())["class_names"]
    assert names == ["blue", "red"]
    for count in (1, 3):
        images = np.zeros((count, 64, 64, 3), np.uint8)
        images[-1] = cv2.resize(EXPECTED["image"], (64, 64))
        if kind == "onnx":
            found = onnx_file.run(content, {"images": images})
        else:
            found = jax.export.deserialize(bytearray(content)).call(images)
        assert_expected(jax.device_get(found), np.tile([80 / 64, 60 / 64], 2))


def test_safetensors_is_a_whole_model(blocks, tmp_path):
    path = tmp_path / "model.safetensors"
    assert export("safetensors", path, f"--config.data.path={blocks}")[0] == 0
    assert str(blocks).encode() not in path.read_bytes()
    assert "params/head/box/kernel" in safetensors.numpy.load_file(path)
    for source in path, GOLDEN / "exports/v1.safetensors":
        model = jaxdet.load(source)
        [found] = model.predict([EXPECTED["image"]], 0.3)
        assert_expected({key: x[None] for key, x in vars(found).items() if x is not None}, 1)
        assert (model.class_names, model.step) == (("blue", "red"), 200)
    scoring = "eval", f"--weights={path}", f"--config.data.path={blocks}", "--split=val"
    assert run(*scoring)[0] == run(*scoring, f"--weights={path}")[0] == 0
    again = "export", f"--weights={path}", "--format=safetensors", f"--output={tmp_path}"
    assert "would replace" in run(*again)[2]
    config = jaxdet.load(path, overrides={"init.checkpoint": path}).config
    assert jaxdet.api.initial_weights(config).class_names == ("blue", "red")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"jaxdet_format":"1"', '"jaxdet_format":"2"'), "format 2"),
        (('\\"giou\\"', '\\"giou\\ '), "damaged"),
        (('\\"small\\"', '\\"os.xx\\"'), "trust_code"),
    ],
)
def test_a_strange_safetensors_export_is_refused(change, message, tmp_path):
    content = (GOLDEN / "exports/v1.safetensors").read_bytes().replace(*map(str.encode, change))
    with pytest.raises(UserError, match=message):
        jaxdet.load(write(tmp_path / "a.safetensors", content))


def test_an_export_that_differs_or_would_replace_a_file_is_not_written(tmp_path, monkeypatch):
    write(tmp_path / "theirs.onnx", b"mine")
    before, real = contents(tmp_path), onnx_file.run
    assert "would replace" in export("onnx", tmp_path / "theirs.onnx")[2]
    monkeypatch.setattr(
        onnx_file, "run", lambda *x: (found := real(*x)) | {"boxes": found["boxes"] + 1}
    )
    status, _, said = export("onnx", tmp_path / "new.onnx")
    assert (status, "it differs" in said, contents(tmp_path)) == (2, True, before)


@pytest.mark.parametrize("field", ["boxes", "scores", "labels", "masks", "valid", None])
def test_agreement_sees_each_field_and_no_order(field):
    rng = np.random.default_rng(0)
    ours = dict(
        boxes=rng.random((1, 9, 4)), scores=rng.random((1, 9)), labels=np.zeros((1, 9), int)
    )
    ours |= dict(masks=np.zeros((1, 9, 2, 2)), valid=np.ones((1, 9), bool))
    theirs = {name: x[:, ::-1].copy() for name, x in ours.items()}
    if field:
        theirs[field][0, 0] = 0 if field == "valid" else 9
    assert agreement.compare(ours, theirs, agreement.Tolerance()).holds == (field is None)


@pytest.mark.slow
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_onnxruntime_without_jax_gives_the_models_ap(resize, default_run, tmp_path):
    data = jaxdet.open_dataset(split="val")
    model = jaxdet.load(default_run, overrides={"data.resize": resize})
    for example in data:
        write(tmp_path / "images" / example.name, example.image)
    [path], _ = jaxdet.export(model, "onnx", tmp_path)
    code = "import runpy, sys; sys.modules.update(jax=None, jaxdet=None)\n"
    code += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    arguments = ROOT / "experiments/run_onnx.py", path, tmp_path / "images", tmp_path / "found.json"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert (
        run("eval", f"--detections={tmp_path}/found.json", f"--json={tmp_path}/scores.json")[0] == 0
    )
    ours, theirs = json.loads((tmp_path / "scores.json").read_text()), model.evaluate(data).scores
    assert (ours["AP"], ours["AP50"]) == pytest.approx((theirs["AP"], theirs["AP50"]), abs=0.002)
    assert ours["AP50"] > 0.9
