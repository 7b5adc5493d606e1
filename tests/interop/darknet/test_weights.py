"""Weights files in and out, their class names, and the commands that take them."""

import json
import struct

import cv2
import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import jaxdet
from jaxdet import UserError
from jaxdet.detectors.yolo.network import Network
from jaxdet.interop.darknet.export import darknet_files
from tests.references import assert_agrees, darknet_cases, real_data, recorded
from tests.samples import CFG, FLOATS, contents, run, write, write_weights


@pytest.fixture
def cfg(tmp_path):
    return write(tmp_path / "cfg/a.cfg", CFG)


def export(cfg, weights, output, *flags):
    files = f"--config={cfg}", f"--weights={weights}", f"--output={output}"
    return run("export", "--format=darknet", *files, *flags)


@darknet_cases("forward/*.weights", "alexeyab/*.weights")
def test_read_and_written_again_are_the_same_bytes_and_the_same_network(path, tmp_path):
    assert export(path.with_suffix(".cfg"), path, tmp_path / "b.weights")[0] == 0
    assert (tmp_path / "b.weights").read_bytes() == path.read_bytes()
    old, new = (
        jaxdet.load(p.with_suffix(".cfg"), weights=p) for p in (path, tmp_path / "b.weights")
    )
    assert new.config.model == old.config.model


@pytest.mark.parametrize("version", [(0, 1, 0), (0, 2, 0), (0, 2, 5), (1001, 0, 0)])
def test_both_headers(version, cfg, tmp_path):
    seen = 2**40 + 1 if version[1] == 2 else 2**31 + 1
    path = write_weights(tmp_path / "a.backup", version, seen)
    model, plain = (
        jaxdet.load(cfg, weights=p) for p in (path, write_weights(tmp_path / "b.weights"))
    )
    jax.tree.map(np.testing.assert_array_equal, model.variables, plain.variables)
    assert darknet_files(model, "a")[".weights"] == path.read_bytes()
    cleared = darknet_files(model, "a", clear_counter=True)[".weights"]
    assert cleared == write_weights(tmp_path / "c.weights", version, 0).read_bytes()


@pytest.mark.parametrize(("fork", "arrays"), [("pjreddie", 3), ("alexeyab", 4)])
def test_a_lone_batch_norm_has_a_bias_in_one_fork(fork, arrays, tmp_path):
    cfg = write(tmp_path / "a.cfg", CFG.replace("[maxpool]", "[batchnorm]\n[maxpool]"))
    path = write_weights(tmp_path / "a.weights", count=FLOATS + 8 * arrays)
    model = jaxdet.load(f"{cfg}:{fork}", weights=path)
    assert model.variables["params"]["layers"]["001"]["norm"]["bias"].any() == (arrays == 4)
    assert darknet_files(model, "a")[".weights"] == path.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], f"has {16 + 4 * FLOATS:,} bytes, .* take {20 + 4 * FLOATS:,}"),
        (lambda data: data + b"\0", "another cfg"),
        (lambda data: data + bytes(4 * 2 * 9), "would fit with 3 classes"),
        (lambda data: data[: -4 * 14 * 9], "ends after layer 0, so it is a backbone"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "not Darknet's weights"),
        (lambda data: b"<!DOCTYPE html><html>" + data, "web page"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "layer 2 .* diverged"),
    ],
)
def test_weights_that_do_not_fit(change, message, cfg, tmp_path):
    path = write_weights(tmp_path / "a.weights")
    with pytest.raises(UserError, match=message):
        jaxdet.load(cfg, weights=write(path, change(path.read_bytes())))


def test_weights_of_the_wrong_kind_and_a_cfg_with_none(cfg, tmp_path):
    with pytest.raises(UserError, match=r"Give its \.cfg"):
        jaxdet.load("ssd", weights=write_weights(tmp_path / "a.weights"))
    with pytest.raises(UserError, match="takes Darknet's"):
        jaxdet.load(cfg, weights=write(tmp_path / "a.pt", "x"))
    with pytest.raises(UserError, match="goes with --weights"):
        jaxdet.load(cfg)


def test_a_python_config_takes_its_classes_from_the_size(cfg, tmp_path):
    config = jaxdet.load_config(cfg)
    config.init.classes = 0
    path = write_weights(tmp_path / "a.weights", count=FLOATS + 3 * 2 * 9)
    assert jaxdet.load(config, weights=path).class_names == tuple("01234")


def test_class_names(cfg, tmp_path, caplog):
    def names(**given):
        return jaxdet.load(cfg, weights=write_weights(tmp_path / "a.weights"), **given).class_names

    assert names() == ("0", "1")
    assert "they are numbers" in caplog.text
    write(tmp_path / "data/obj.names", "größer\r\n大 b\r\n".encode("utf-8-sig"))
    write(tmp_path / "data/obj.data", "classes = 2\nnames = data/obj.names\n")
    write(tmp_path / "cfg/three.data", "classes=3\nnames=lost.names")
    assert names() == ("größer", "大 b")
    write(tmp_path / "cfg/other.names", "c\nc")
    other = write(tmp_path / "cfg/other.data", "classes=2\nnames=other.names")
    assert names() == ("0", "1")  # Two projects fit, so neither is taken.
    assert names(overrides={"data.path": str(other)}) == names(names=other) == ("c 0", "c 1")
    other.unlink()
    turned = write(tmp_path / "far/turned.data", "classes=2\nnames=turned.names")
    write(tmp_path / "far/turned.names", "大 b\ngrößer")
    assert names(overrides={"data.path": str(turned)}) == ("größer", "大 b")
    assert "in two orders" in caplog.text
    write(cfg.with_suffix(".names"), "x\ny")
    assert names(overrides={"data.path": str(turned)}) == ("x", "y")
    with pytest.raises(UserError, match="has 1 names, but the weights have 2"):
        names(names=write(tmp_path / "one.txt", "a"))


@pytest.mark.reference
def test_partial_and_average_are_darknets(tmp_path):
    folder = recorded("darknet")
    net = folder / "forward/yolov2.cfg", folder / "forward/yolov2.weights"
    assert export(*net, tmp_path / "v2.conv.5", "--cut=5")[1] == f"{tmp_path}/v2.conv.5\n"
    assert (tmp_path / "v2.conv.5").read_bytes() == (
        folder / "pipeline/partial_5.weights"
    ).read_bytes()

    first, *more = (folder / f"train/yolov2_step{step}.weights" for step in (1, 2, 3))
    export(folder / "train/yolov2.cfg", first, tmp_path, *(f"--weights={path}" for path in more))
    ours = (tmp_path / "model.weights").read_bytes()
    theirs = (folder / "pipeline/average_123.weights").read_bytes()
    assert ours[:20] == theirs[:20]
    assert_agrees(*(np.frombuffer(data[20:], "<f4") for data in (ours, theirs)), 1e-6)


@darknet_cases("forward/bn_*.weights", "forward/con*.weights", "forward/xnor.weights")
def test_folding_batch_norm_keeps_the_outputs(path, tmp_path):
    export(path.with_suffix(".cfg"), path, tmp_path, "--fold_norm")
    assert "batch_normalize" not in (tmp_path / "model.cfg").read_text()
    model = jaxdet.load(tmp_path / "model.cfg", weights=tmp_path / "model.weights")
    arrays, network = np.load(path.with_suffix(".npz")), Network(model.config.model, 1)
    images = 255 * arrays["input"].transpose(0, 2, 3, 1)
    ours = jax.jit(network.apply, static_argnums=2)(model.variables, images, False)[-1]
    assert_agrees(ours.transpose(0, 3, 1, 2).reshape(arrays["output"].shape), arrays["output"])


def test_the_written_cfg_trains_as_the_read_one(tmp_path):
    text = (
        CFG.replace("filters=14", "filters=14\nlearning_rate=3")
        + "mask=0,1\nrandom=1.5\nresize=1.2"
    )
    cfg = write(tmp_path / "a.cfg", text.replace("[maxpool]", "[maxpool]\nstopbackward=800"))
    export(cfg, write_weights(tmp_path / "a.weights"), tmp_path / "out")
    assert jaxdet.load_config(
        tmp_path / "out/model.cfg", {"init.names": "x"}
    ) == jaxdet.load_config(cfg, {"init.names": "x"})


def test_proposal_recall_counts_objects_of_any_class(cfg, blocks, tmp_path):
    weights, only = write_weights(tmp_path / "a.weights"), {"model.proposals_only": True}
    model, data = jaxdet.load(cfg, weights=weights, overrides=only), jaxdet.open_dataset(blocks)
    assert len(model.for_scoring(data).objects) == len(data.objects)
    assert "proposals/AR100" in model.evaluate(data).scores


def test_export_replaces_none_of_the_users_files(cfg, tmp_path):
    weights, before = write_weights(cfg.with_name("b.weights")), contents(tmp_path)
    for output in weights, cfg.with_suffix(".weights"):
        status, _, err = export(cfg, weights, output)
        assert (status, "would replace" in err, contents(tmp_path)) == (2, True, before)


@pytest.mark.reference
def test_valid_writes_darknets_result_files_and_needs_no_labels(tmp_path):
    folder = recorded("darknet")
    expected = json.loads((folder / "pipeline/valid_outputs.json").read_text())
    for name, image in np.load(folder / "pipeline/valid_images.npz").items():
        write(tmp_path / f"data/{name}.png", image.transpose(1, 2, 0))
    write(tmp_path / "data/valid.txt", "\n".join(expected["images"]))
    write(tmp_path / "data/obj.names", "\n".join(expected["names"]))
    data = write(tmp_path / "data/obj.data", "classes=4\nvalid=valid.txt\nnames=obj.names")
    net = f"--config={folder}/forward/yolov2.cfg", f"--weights={folder}/forward/yolov2.weights"
    status, _, err = run("eval", *net, f"--config.data.path={data}", f"--valid={tmp_path}/out")
    assert (status, "not scored" in err) == (0, True)

    def rows(name, text):
        if name.endswith(".json"):
            return np.array(
                [
                    [x["image_id"], x["category_id"], x["score"], *x["bbox"]]
                    for x in json.loads(text)
                ]
            )
        return np.array([line.removeprefix("val_").split() for line in text.splitlines()], float)

    for name, text in expected["files"].items():
        ours, theirs = rows(name, (tmp_path / "out" / name).read_text()), rows(name, text)
        # Exempt: Darknet also writes boxes that lie wholly in the border, with no area left.
        corner = 0 if name.endswith(".json") else theirs[:, -4:-2] - 1
        theirs = theirs[
            (theirs[:, -2:] > corner).all(1)
            & (name.endswith(".json") | (theirs[:, -2:] > 1).all(1))
        ]
        _, order = linear_sum_assignment(cdist(ours, theirs))
        assert len(ours) == len(theirs) > 0
        np.testing.assert_allclose(ours, theirs[order], atol=1e-3)


@pytest.mark.parametrize("fork", ["pjreddie", "alexeyab"])
def test_a_classifier_gives_its_best_classes(fork, tmp_path):
    net = recorded("darknet/forward/classifier")
    arrays = np.load(f"{net}.npz")
    image = np.uint8(255 * arrays["input"][0].clip(0, 1)).transpose(1, 2, 0)
    wide = np.pad(image, [(0, 0), (2, 2), (0, 0)])  # AlexeyAB's takes the middle.
    picture = write(tmp_path / "a.png", wide if fork == "alexeyab" else image)
    files = f"--config={net}.cfg:{fork}", f"--weights={net}.weights", f"--input={picture}"
    status, out, _ = run("predict", *files, f"--output={tmp_path}/out", "--config.model.top_k=3")
    rows = json.loads((tmp_path / "out/detections.json").read_text())
    model = jaxdet.load(f"{net}.cfg", weights=f"{net}.weights")
    chances = Network(model.config.model, 10).apply(model.variables, image[None], False)[-1].ravel()
    assert [row["class"] for row in rows] == [str(label) for label in np.argsort(-chances)[:3]]
    np.testing.assert_allclose([row["score"] for row in rows], np.sort(chances)[:-4:-1], atol=2e-4)
    assert (status, f"{rows[0]['score']:.2%}  {rows[0]['class']}" in out) == (0, True)


@pytest.fixture(scope="module")
def fastest():
    cfg = real_data("darknet/yolo-fastest/yolo-fastest-1.1.cfg")
    return cfg, cfg.with_suffix(".weights")


@pytest.mark.reference
def test_yolo_fastest_finds_what_darknet_does(fastest, tmp_path):
    runs = json.loads(recorded("darknet/yolo_fastest/detections.json").read_text())["runs"]
    files = f"--config={fastest[0]}", f"--weights={fastest[1]}"
    assert (
        run("predict", *files, f"--input={real_data('darknet/data')}", f"--output={tmp_path}")[0]
        == 0
    )
    rows = json.loads((tmp_path / "detections.json").read_text())
    for case in (r for r in runs if (r["resize"], r["nms_rule"]) == ("stretch", "greedynms")):
        ours = [row for row in rows if row["file"] == case["image"]]
        assert len(ours) == len(case["detections"])
        for theirs in case["detections"]:
            center, size = np.reshape(theirs["box_cxcywh"], (2, 2))
            box = np.r_[center - size / 2, center + size / 2].clip(0, 2 * case["image_wh"])
            [twin] = [
                x for x in ours if x["class"] == theirs["name"] and abs(box - x["box"]).max() < 2
            ]
            assert twin["score"] == pytest.approx(theirs["score"], abs=0.02)
    assert cv2.imread(str(tmp_path / "dog.jpg")).shape == (576, 768, 3)


@pytest.mark.reference
def test_yolo_fastest_layer_by_layer_and_byte_for_byte(fastest):
    model = jaxdet.load(fastest[0], weights=fastest[1])
    assert darknet_files(model, "a")[".weights"] == fastest[1].read_bytes()
    arrays = np.load(recorded("darknet/yolo_fastest/dog_fixed_input.npz"))
    network = jax.jit(Network(model.config.model, 80).apply, static_argnums=2)
    outputs = jax.device_get(
        network(model.variables, arrays["image_u8"].transpose(1, 2, 0)[None], False)
    )
    np.testing.assert_allclose(
        [np.mean(x**2) ** 0.5 for x in outputs[1:]], arrays["layer_rms"], 1e-4
    )
    for index in 120, 129:
        assert_agrees(outputs[1 + index].transpose(0, 3, 1, 2), arrays[f"layer_{index}"])
