"""Cfg files as they arrive, and the configs that they become."""

import math

import pytest

import jaxdet
from jaxdet import UserError
from jaxdet.config import as_plain
from jaxdet.detectors.yolo.network import describe
from jaxdet.training.optimizer import schedule
from tests.references import SHARED, real_data
from tests.samples import CFG, run, write, write_weights


def config_of(tmp_path, text=CFG, ending="", **overrides):
    spelled = {key.replace("__", "."): value for key, value in overrides.items()}
    path = write(tmp_path / "a.cfg", text)
    return jaxdet.load_config(f"{path}{ending}", {"train.gpus": 1} | spelled)


def changed(old, new):
    assert old in CFG
    return CFG.replace(old, new, 1)


def line_of(text):
    return 1 + CFG.splitlines().index(text)


@pytest.mark.parametrize(
    "text",
    [
        CFG.replace("\n", "\r\n").encode("utf-8-sig"),
        CFG.replace("\n", " \n\n").encode("utf-16"),
        CFG.replace("=", " =\t").replace(",", " , ").strip(),
        CFG.replace("\n", " # größer, 大 = 3\n; [note]\n"),
        CFG.replace("convolutional", "conv")
        .replace("[net]", "[network]")
        .replace("maxpool", "max"),
        changed("filters=8", "filters=8\ngroups=1\nxnor=0\ndilation=1\nantialiasing=0"),
        changed("filters=8", "filters=8.5"),
        changed("40,40", "40,40,"),
        changed("num=2", "num=2\nmax=200\nthresh=.01"),
    ],
    ids=["crlf", "utf16", "spaces", "comments", "short", "defaults", "prefix", "comma", "idle"],
)
def test_forms_give_the_same_config(text, tmp_path):
    assert config_of(tmp_path, text) == config_of(tmp_path)


def test_of_a_key_given_twice_the_first_counts(tmp_path, caplog):
    assert config_of(tmp_path, changed("filters=8", "filters=8\nfilters=9")) == config_of(tmp_path)
    assert f"lines {line_of('filters=8')} and {line_of('filters=8') + 1}: filters" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters=14", "filters=255", "filters is 255, .* classes=2, needs filters=14"),
        ("[maxpool]", "[sam]", r"no layer \[sam\]"),
        ("filters=8", "filter=8", "no key 'filter'.*\nDid you mean 'filters'"),
        ("filters=8", "dilation=2", "does not support dilation=2"),
        ("num=2", "new_coords=1\nnum=2", "does not support new_coords=1"),
        pytest.param("filters=8", "\n".join(f"k{i}=1" for i in range(50)), "key 'k0'", id="first"),
        ("filters=8", "filters=many", "'many', where it needs a number"),
        ("filters=8", "filters=-8", "filters is -8"),
        ("filters=8", "filters 8", "neither a"),
        ("activation=leaky", "activation=laeky", "activation is 'laeky'"),
        ("learning_rate=0.01", "learning_rate=0,01", "with a point"),
        ("anchors=20,24,40,40", "anchors=20,24 40,40", "3 numbers, but num=2 needs 4"),
        ("policy=steps", "policy=cosine", "policy.kind is 'cosine'"),
        ("num=2", "jitter=1.5\nnum=2", "jitter: .* less than 1"),
        ("classes=2", "classes=0", "Give 1 or more"),
        ("steps=30", "steps=30,40", "one of scales= for each"),
        ("[maxpool]", "[route]\nlayers=7\n[maxpool]", "layer 7, which is not an earlier one"),
        ("[maxpool]", "[shortcut]\n[maxpool]", "needs from="),
        ("[maxpool]", "[reorg]\nstride=3\n[maxpool]", "sides that 3 divides"),
        ("[yolo]", "[yolo]\nmask=1,2", "mask has 2"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, message, tmp_path):
    with pytest.raises(UserError, match=rf"a\.cfg, line {line_of(old)}: .*{message}"):
        config_of(tmp_path, changed(old, new))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no Darknet cfg"),
        ("[metadata]\nname=x\n[options]", "no Darknet cfg"),
        ("<html>", r"starts with \[net\]"),
        (changed("width=64", ""), "needs its width"),
        ("# größer".encode("cp1252"), "Save it as UTF-8"),
        (CFG + "[avgpool]\n" * 1000, "up to 1000 layers"),
        (CFG + " " * 2**22, "over 4 MiB"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_cfg(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        config_of(tmp_path, text)


def test_keys_that_change_only_training_are_listed(tmp_path, caplog):
    text = changed("num=2", "num=2\nlabel_smooth_eps=0.1\ncls_normalizer=1.0")
    config_of(tmp_path, text.replace("[net]", "[net]\ngaussian_noise=5\ntrack=0"))
    assert "gaussian_noise (line 2)" in caplog.text
    assert "label_smooth_eps (line" in caplog.text
    assert "cls_normalizer (line" not in caplog.text
    assert "track" not in caplog.text


def test_the_fork_is_chosen_from_the_files_and_can_be_overridden(tmp_path, caplog):
    def rules(*args, **overrides):
        config = config_of(tmp_path, *args, **overrides)
        model = config.model
        outer, rule = model.style.norm_outer_epsilon, model.layers[-1]["rule"]
        return rule, config.data.resize, outer, model.distance_power

    original, other = ("pjreddie", "letterbox", 1e-6, 0), ("alexeyab", "stretch", 0, 0)
    caplog.set_level("INFO", "jaxdet")
    assert rules() == original
    assert "as pjreddie's Darknet does" in caplog.text
    assert rules(CFG, ":alexeyab") == other
    assert rules(model__fork="alexeyab") == other
    assert rules(changed("leaky", "mish")) == other
    for revision, expected in (0, original), (5, other):
        weights = write_weights(tmp_path / "a.weights", (0, 2, revision))
        assert rules(init__checkpoint=weights) == expected
    assert rules(CFG + "nms_kind=greedynms") == (*other[:3], 0.6)
    assert rules(CFG + "nms_kind=diounms\nbeta_nms=.9") == (*other[:3], 0.9)
    assert rules(CFG + "nms_kind=greedynms", ":pjreddie") == original
    assert rules(changed("[net]", "[net]\nletter_box=1"))[1] == "letterbox"
    assert rules(data__resize="stretch")[1:3] == ("stretch", 1e-6)
    with pytest.raises(UserError, match="no fork 'hank'"):
        rules(CFG, ":hank")


def test_training_follows_net(tmp_path):
    keys = "adam=1\nB1=.8\nangle=7\nhue=.1\nexposure=1.5\nflip=0\nmosaic=1"
    text = changed("[net]", f"[net]\n{keys}") + "jitter=.3\nresize=1.5\nrandom=1"
    config = config_of(tmp_path, text.replace("filters=14", "filters=14\nlearning_rate=3"))
    train, optimizer = config.train, config.optimizer
    assert (train.batch_size, train.accumulate, train.steps) == (8, 2, 40)
    assert (optimizer.name, optimizer.momentum, optimizer.epsilon) == ("adam", 0.8, 1e-6 / 8)
    assert optimizer.multipliers == (("layers/002", 3),)
    augment = {part["name"]: part for part in config.data.augment}
    assert list(augment) == ["rotate", "jitter_borders", "mosaic", "distort"]
    assert augment["jitter_borders"] == dict(name="jitter_borders", amount=0.3, resize=1.5)
    assert config.data.multiscale.factors == (1 / 1.4, 1.4)
    assert config_of(tmp_path, CFG + "random=1").data.multiscale.sides == (320, 608)
    testing = config_of(tmp_path, changed("batch=8", "batch=1")).train
    assert (testing.batch_size, testing.accumulate) == (1, 1)


def test_stopbackward(tmp_path):
    stop = changed("[maxpool]", "[maxpool]\nstopbackward=800")
    assert config_of(tmp_path, stop).train.freeze == ("layers/000",)
    assert config_of(tmp_path, stop, ":alexeyab").model.held == (2, 800)


def test_several_gpus_multiply_the_batch_and_the_rate_and_keep_the_schedule(tmp_path):
    one, four = config_of(tmp_path), config_of(tmp_path, train__gpus="4")
    assert (four.train.batch_size, four.train.steps) == (32, 10)
    assert four.optimizer.learning_rate == 4 * one.optimizer.learning_rate
    assert [schedule(four)(n) for n in range(10)] == [schedule(one)(n) for n in range(3, 40, 4)]


def test_a_cfg_converts_to_a_python_config(tmp_path):
    expected = config_of(tmp_path, init__names='it\'s "quoted"\n', train__steps=7)
    flags = f"--config={tmp_path}/a.cfg", "--config.train.steps=7", f"--output={tmp_path}/a.py"
    flags += ('--config.init.names=it\'s "quoted"\n', "--config.train.gpus=1")
    assert run("convert", "--format=config", *flags)[0] == 0
    assert jaxdet.load_config(tmp_path / "a.py") == expected
    assert "exists" in run("convert", "--format=config", *flags)[2]


# The sizes of their published files: `darknet19.weights`, `yolov2.weights`, and so on.
BYTES = {
    "yolov2": 203_934_260 - 16,
    "yolov2-tiny": 44_948_600 - 20,
    "yolov3": 248_007_048 - 20,
    "yolov3-spp": 252_209_544 - 20,
    "yolov3-tiny": 35_434_956 - 20,
    "yolov4": 257_717_640 - 20,
    "yolov4-tiny": 24_251_276 - 20,
    "yolo-fastest-1.1": 1_384_268 - 20,
}


@pytest.mark.parametrize(
    "name",
    [p.relative_to(SHARED / "data") for p in sorted(SHARED.glob("data/**/*.cfg"))] or ["darknet"],
    ids=str,
)
def test_every_published_cfg_builds(name):
    config = jaxdet.load_config(path := real_data(name))
    classes, (height, width) = config.init.classes, config.data.size
    layers = describe(config.model, config.data.size, classes)
    strides = []
    for section, layer in zip(config.model.layers, layers, strict=True):
        if section["name"] in ("region", "yolo"):
            count = len(section.get("mask") or section["anchors"])
            strides.append(height // layer.input[0])
            assert layer.input == (height / strides[-1], width / strides[-1], count * (5 + classes))
    last = config.model.layers[-1]
    if last["name"] == "softmax":
        assert layers[-1].output == (1, 1, 1000)
    elif last["name"] == "detection":
        assert layers[-1].input == (1, 1, 49 * (20 + 5 * last["num"]))
    else:
        assert sorted(strides) == [8, 16, 32][-len(strides) :]
    if path.stem in BYTES:
        floats = sum(math.prod(shape) for layer in layers for shape in layer.arrays.values())
        assert 4 * floats == BYTES[path.stem]


@pytest.mark.parametrize("variant", ["v2", "v2_tiny", "v3", "v3_tiny"])
def test_the_variants_are_darknets_own_networks(variant):
    def network(config):
        layers = as_plain(config.model.layers)
        for layer in layers:  # On a 1x1 convolution, `pad` does nothing.
            layer.update({"pad": True} if layer.get("size") == 1 else {})
        return layers, config.model.style, config.data.size, config.data.augment

    cfg = real_data(f"darknet/cfg/yolo{variant.replace('_', '-')}.cfg")
    assert network(jaxdet.load_config(f"yolo:{variant}")) == network(jaxdet.load_config(cfg))


def test_check_prints_the_layers_of_a_cfg_alone():
    status, out, _ = run("check", f"--config={real_data('darknet/cfg/yolov3-tiny.cfg')}")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["0", "convolutional", "3x3/1", "416x416x16", "496", "149.5"] in rows
    assert ["20", "route", "19,8", "26x26x384"] in rows
    assert "5.565 GFLOPs" in out
