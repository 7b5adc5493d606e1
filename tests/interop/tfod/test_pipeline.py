"""From the text of a pipeline.config to a config."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdet
from jaxdet.config import as_plain
from jaxdet.data.augment import pipeline
from jaxdet.data.dataset import Example
from jaxdet.errors import UserError
from jaxdet.interop.tfod import augment, inert
from jaxdet.interop.tfod.parsing import pipeline_class
from jaxdet.interop.tfod.project import read_project
from jaxdet.structs import Instances
from tests.golden.tfod.seeded import inputs
from tests.references import ROOT, real_data, recorded
from tests.samples import PIPELINE, run, write

STOPS = {
    "tf1/rfcn_resnet101_coco": "rfcn_box_predictor is not supported",
    "tf2/centernet_resnet101_v1_fpn_512x512_coco17_tpu-8": "model.center_net is not supported",
    "tf2/ssd_efficientdet_d0_512x512_coco17_tpu-8": "b0_bifpn_keras', which is not",
}


def project(folder, *changes, text=PIPELINE, **overrides):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    spelt = {key.replace("__", "."): value for key, value in overrides.items()}
    return read_project(write(folder / "pipeline.config", text), spelt)


def in_training(fields):
    return "train_config {", f"train_config {{ {fields}"


def known_fields():
    """Each field of ours, with its record in the API's own listing, if it has one."""
    listing = json.loads(recorded("tfod/defaults.json").read_text())
    pending, seen = [(pipeline_class().DESCRIPTOR, "TrainEvalPipelineConfig")], set()
    while pending:
        message, name = pending.pop()
        if message.fields and name not in seen:
            seen.add(name)
            theirs = listing["messages"][name]
            assert set(theirs) <= set(message.fields_by_name)
            for field in message.fields:
                yield field, theirs.get(field.name), listing["enums"]
                if field.message_type:
                    pending.append((field.message_type, theirs[field.name]["message"]))


@pytest.mark.reference
def test_the_schema_has_the_apis_fields_and_defaults():
    names, retired = set(), set()
    for field, theirs, enums in known_fields():
        names.add(field.name)
        if theirs is None:
            retired.add(field.name)
            continue
        assert field.type == getattr(field, f"TYPE_{theirs['type'].upper()}")
        assert field.is_repeated == theirs.get("repeated", False)
        assert bool(field.containing_oneof) == ("oneof" in theirs)
        if field.enum_type:
            assert {x.name: x.number for x in field.enum_type.values} == enums[theirs["enum"]]
            assert field.default_value == enums[theirs["enum"]][theirs["default"]]
        elif "default" in theirs:
            rounded = np.float32 if theirs["type"] == "float" else type(field.default_value)
            assert field.default_value == rounded(theirs["default"])
    assert retired == {"batch_norm_trainable", "first_stage_only"}
    assert set(inert.REASONS) <= names


def test_the_manual_names_every_augmentation():
    manual = (ROOT / "docs/tensorflow.md").read_text()
    assert [name for name in augment._TRANSLATIONS if f"`{name}`" not in manual] == []


def test_the_zoos_configs_translate_or_name_what_they_need(tmp_path):
    paths = sorted(real_data("tfod/configs").glob("*/*.config"))
    assert len(paths) == 18
    for path in paths:
        if stop := STOPS.get(f"{path.parent.name}/{path.stem}"):
            status, _, err = run("check", f"--config={path}")
            assert (status, stop in err, f"{path}, line " in err) == (2, True, True)
            continue
        written = tmp_path / path.parent.name / f"{path.stem}.py"
        assert run("convert", f"--config={path}", "--format=config", f"--output={written}")[0] == 0
        assert as_plain(jaxdet.load_config(written)) == as_plain(jaxdet.load_config(path))
        assert max(map(len, written.read_text().splitlines())) <= 100


@pytest.mark.slow
@pytest.mark.parametrize("version", ["tf1", "tf2"])
def test_the_zoos_training_steps_trace_without_data(version):
    for path in real_data(f"tfod/configs/{version}").glob("*.config"):
        if f"{version}/{path.stem}" not in STOPS:
            status, out, err = run("check", f"--config={path}")
            assert (status, "The config can run" in out) == (0, True), err


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  # a “remark” { \n"),
        lambda text: text.replace(" {", ": {").replace('"', "'"),
        lambda text: text.replace("{", "<").replace("}", ">;"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace(
            "[1, 2, 0.5, 3, 0.3333]", " aspect_ratios: ".join(["1", "2", ".5f", "3", "0.3333"])
        ),
        lambda text: text.replace("batch_size: 4", "batch_size: 9 batch_size: 4"),
        lambda text: text.replace("train.record", 'train" ".record').replace("data/", "data\\\\"),
    ],
)
def test_forms_that_change_nothing(change, tmp_path):
    for name in ("train.record", "val.record", "map.pbtxt"):
        write(tmp_path / "data" / name, "")
    clean, other = (project(tmp_path, text=text) for text in (PIPELINE, change(PIPELINE)))
    assert as_plain(other.config) == as_plain(clean.config)
    assert other.absent == []


def test_each_field_is_applied_or_listed(tmp_path):
    changes = [
        in_training("sync_replicas: true use_newer_thing: false use_multiclass_scores: false"),
        ("random_horizontal_flip", "random_adjust_hue {} random_horizontal_flip"),
        ("min_depth: 4", "min_depth: 4 batch_norm_trainable: true"),
        ("eval_config {", "eval_config { newer { list: [{a: 1}, {a: 2}] } newest: 3"),
    ]
    changed = project(tmp_path, *changes)
    assert as_plain(changed.config) == as_plain(project(tmp_path).config)
    reasons = {entry.field: entry.reason for entry in changed.account}
    assert reasons["train_config.batch_size"] == reasons["model.ssd.num_classes"] == ""
    assert reasons["train_config.data_augmentation_options[0].random_horizontal_flip"] == ""
    assert "comes later" in reasons["train_config.data_augmentation_options[0].random_adjust_hue"]
    assert "share of each batch" in reasons["train_config.sync_replicas"]
    assert "it is off" in reasons["train_config.use_newer_thing"]
    assert reasons["train_config.use_multiclass_scores"] == ""
    assert "no use of it" in reasons["model.ssd.feature_extractor.batch_norm_trainable"]
    assert "unknown" in reasons["eval_config.newer"]
    assert "unknown" in reasons["eval_config.newest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"ssd_mobilenet_v1"', "“ssd_mobilenet_v1”"), r"line 4, column 33: .*\nUse straight"),
        (("eval_config {", "```\neval_config {"), r"line \d+, column 1: .*\n.*text after"),
        (("eval_config {", "Copy code\neval_config {"), r"line \d+, column \d+"),
        (("eval_config {", "Note: mine\neval_config {"), r"column 1: Note is not a field"),
        (("data/train", "C:\\Users\\train"), "forward slashes"),
        (("batch_size: 4", "batch_size: 0.5"), r"line \d+, column \d+: .*integer"),
        (("batch_size: 4", "batch_size: 0"), "pipeline.config gives .*batch_size is 0"),
        (("batch_size: 4", "batch_sise: 0"), "batch_sise is not a field.*'batch_size'"),
        (in_training("use_newer_thing: true"), "train_config.use_newer_thing is not a field"),
        (
            in_training("use_multiclass_scores: true"),
            r"column 16: .*use_multiclass_scores is not sup",
        ),
        (in_training("use_moving_average: false"), "use_moving_average belongs in another block"),
        (("eval_config {", "eval_config { graph_rewriter {}"), "belongs in another block"),
        (("iou_similarity {}", "iou_similarity { a: 3 }"), r"iou_similarity\.a is not a field"),
        (("RELU_6", "RELU6"), "Choose from: NONE, RELU, RELU_6"),
        (("random_horizontal_flip", "autoaugment_image"), "autoaugment_image is not supported"),
        (("scale: true", "center: false"), r"batch_norm\.center is not supported"),
        (("iou_similarity", "ioa_similarity"), "ioa_similarity is not supported"),
        (("fixed_shape_resizer", "conditional_shape_resizer"), "conditional_shape_resizer is not"),
        (("num_classes: 3", ""), "model.ssd.num_classes needs"),
        (("SIGMOID", "IDENTITY"), "score_converter is 'IDENTITY'"),
        (("min_depth: 4", "pad_to_multiple: 32"), "pad_to_multiple is 32"),
        (("{ num_layers: 3", "{ num_layers: 4"), "num_layers is 4.*has 3 maps"),
        (("coco_detection", "oid_V2_detection"), r"metrics_set\[0\] is 'oid_V2"),
        (("coco_detection", "coco_mask"), "the model predicts none"),
        (in_training("freeze_variables: 'Mobilnet'"), r"freeze_variables\[0\] matches no var"),
        (in_training("freeze_variables: '*'"), "no regular expression"),
        (("eval_config {", "eval_config {" + "a {" * 200 + "}" * 200), "more than 100 deep"),
        (("eval_config {", "#" * 2**20), "over 1 MiB"),
        (("model {", "item {"), "has no section `model`"),
    ],
)
def test_what_cannot_run_stops_by_name(change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        project(tmp_path, change)


@given(st.randoms(use_true_random=True))
def test_a_mangled_file_gives_only_clear_errors(tmp_path_factory, rng):
    folder = tmp_path_factory.getbasetemp()
    for _ in range(10):
        words = rng.choice([PIPELINE, *inputs.CONFIGS.values()]).split()
        numbers = [i for i, word in enumerate(words) if word[0].isdigit()]
        if rng.random() < 0.7:
            words[rng.choice(numbers)] = rng.choice(["0", "-1", "1e30", "nan", "inf", "99999", "1"])
        else:
            words[rng.randrange(len(words))] = rng.choice(["", "{", "}", "[", "[a.b]", *words])
        try:
            assert project(folder, text=" ".join(words)).account
        except UserError as error:
            message = str(error)
            assert message.startswith(str(folder))


def test_paths_resolve_from_here_and_then_from_the_configs_folder(tmp_path, monkeypatch):
    for name in ("here/data/train.record", "there/data/train.record", "there/data/val.record"):
        write(tmp_path / name, "")
    monkeypatch.chdir(tmp_path / "here")
    found = project(tmp_path / "there")
    expected = ("train", "data/train.record"), ("val", str(tmp_path / "there/data/val.record"))
    assert found.config.data.files == expected
    assert [need for need, _ in found.absent] == ["label_map"]
    replaced = project(
        tmp_path / "there",
        in_training("fine_tune_checkpoint: 'a'"),
        data__path="b",
        init__checkpoint="",
    )
    assert (replaced.absent, replaced.config.data.files, replaced.config.init.checkpoint) == (
        [],
        (),
        "",
    )


def test_a_placeholder_stops_only_what_needs_it(tmp_path):
    path = write(tmp_path / "a.config", PIPELINE.replace("data/", "PATH_TO_BE_CONFIGURED/"))
    line = next(n for n, text in enumerate(PIPELINE.splitlines(), 1) if "train.record" in text)
    status, _, err = run(f"--config={path}", f"--workdir={tmp_path / 'run'}")
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert "never filled in" in err
    status, out, _ = run("check", f"--config={path}")
    assert status == 0
    assert f"line {line}, column 28: train_input_reader.tf_record_input_reader.input_path[0]" in out
    assert "train_config.batch_size: 4" in out
    assert "The config can run" in out


@pytest.mark.parametrize(
    ("fields", "frozen"),
    [
        ("freeze_variables: '.*FeatureExtractor.*'", ("backbone", "neck")),
        (
            "freeze_variables: ['Conv2d_0/', 'conv_dw_1/']",
            ("backbone/block0_0/depthwise/conv", "backbone/stem"),
        ),
        (
            "update_trainable_variables: 'BoxPredictor_' freeze_variables: 'r_0/Cl'",
            ("backbone", "head/class0", "neck"),
        ),
    ],
)
def test_frozen_variables_go_by_tensorflows_names(fields, frozen, tmp_path):
    assert project(tmp_path, in_training(fields)).config.train.freeze == frozen


@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ("", ("backbone",)),
        ("from_detection_checkpoint: true", ("backbone", "neck")),
        ("fine_tune_checkpoint_type: 'detection' load_all_detection_checkpoint_vars: true", ()),
        (
            "fine_tune_checkpoint_type: 'classification' from_detection_checkpoint: true",
            ("backbone",),
        ),
        ("fine_tune_checkpoint_type: 'full'", ()),
    ],
)
def test_the_checkpoints_type_chooses_the_parts(fields, parts, tmp_path):
    assert project(tmp_path, in_training(fields)).config.init.parts == parts


def test_a_workdir_is_taken_whole(tmp_path):
    assert project(tmp_path, init__checkpoint=str(tmp_path)).config.init.parts == ()


@pytest.mark.parametrize("start", ["", "runs/old"])
def test_imagenet_weights_bring_their_own_conventions(start, tmp_path):
    text = PIPELINE.replace("mobilenet_v1", "mobilenet_v2")
    model = project(
        tmp_path, text=text, init__backbone="timm/a", init__checkpoint=start
    ).config.model
    assert (model.backbone.mean, model.backbone_style.padding) == (
        (0.485, 0.456, 0.406),
        "symmetric",
    )
    assert model.style.padding == "same"


def test_a_count_of_classes_that_the_label_map_overrules_is_listed(tmp_path):
    write(tmp_path / "data/map.pbtxt", "item { id: 2 name: 'a' }")
    assert "up to the id 2" in project(tmp_path).account[0].reason


def test_evaluation_and_quantisation(tmp_path):
    more = """graph_rewriter { quantization { delay: 7 } }
    eval_input_reader { name: '../train' tf_record_input_reader { input_path: ['a', 'b'] } }"""
    metrics = "'weighted_pascal_voc_detection_metrics' metrics_set: 'pascal_voc_detection_metrics'"
    config = project(tmp_path, ('"coco_detection_metrics"', metrics), text=PIPELINE + more).config
    assert config.eval.protocols == ("voc_weighted", "voc")
    assert config.data.eval_splits == ("val", "___train")
    assert config.data.files[2:] == (("___train", "a"), ("___train", "b"))
    assert as_plain(config.train.quantize) == dict(bits=8, delay=7, per_channel=False)
    assert (config.train.ema, config.eval.averaged) == (0.9999, False)


@pytest.mark.parametrize("name", augment._TRANSLATIONS)
def test_every_augmentation_runs_on_its_defaults(name, tmp_path):
    config = project(tmp_path, ("random_horizontal_flip", name)).config
    apply, rng = pipeline(config.data.augment, ("a",)), np.random.default_rng(0)
    for truth in (Instances.of([30, 20, 90, 100], [0]), Instances.of([], [])) * 10:
        _, image, truth = apply(Example("", inputs.image(), truth), rng, None, (64, 64))
        assert image.dtype == np.uint8
        assert ((truth.boxes >= 0) & (truth.boxes <= image.shape[1::-1] * 2)).all()
