import json

import pytest

import jaxdet
from jaxdet import UserError, load_config
from jaxdet.config import as_plain, complete
from tests.references import ROOT
from tests.samples import write


@pytest.mark.parametrize(
    "name",
    ["ssd", "ssd:mobilenet_v2", "ssd:ssdlite", "ssd:vgg16_300", "retinanet", "retinanet:resnet18"],
)
def test_a_config_is_locked_plain_data(name):
    config = load_config(name)
    assert set(config) == {"seed", "model", "data", "train", "optimizer", "eval", "init"}
    assert as_plain(complete(json.loads(json.dumps(as_plain(config))))) == as_plain(config)
    with pytest.raises(AttributeError, match="locked"):
        config.train.stepz = 1


def test_a_path_and_a_name_are_one_config():
    assert as_plain(load_config(f"{ROOT}/configs/ssd.py:ssdlite")) == as_plain(
        load_config("ssd:ssdlite")
    )


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("data.size", "512", (512, 512)),
        ("data.size", "(240, 320)", (240, 320)),
        ("data.size", "240,320", (240, 320)),
        ("data.eval_splits", "val,2007", ("val", "2007")),
        ("data.path", "007", "007"),
        ("data.skip_missing", "true", True),
        ("train.steps", "1e4", 10_000),
        ("optimizer.learning_rate", "1", 1.0),
        ("optimizer.drops", "0.5", (0.5,)),
        ("model.class_loss.alpha", "None", None),
        ("model.anchors.aspect_ratios", "0.5,2", (0.5, 2.0)),
    ],
)
def test_overrides_as_typed(field, text, value):
    assert load_config("retinanet", {field: text})[field] == value


def test_naming_another_part_starts_from_its_defaults_in_any_order():
    neck = load_config(
        "ssd", {"model.neck.separable": "True", "model.neck.name": "extra_layers"}
    ).model.neck
    assert (neck.separable, "channels" in neck) == (True, False)
    assert (
        load_config("ssd", {"model.neck.name": "fpn"}).model.neck == load_config("ssd").model.neck
    )
    augment = load_config(
        "ssd", {"data.augment.1.hue": "0", "data.augment": "flip,color_jitter"}
    ).data.augment
    assert ([part["name"] for part in augment], augment[1]["hue"]) == (["flip", "color_jitter"], 0)


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("train.step", "1", "no field 'step'. Did you mean 'steps'"),
        ("seed.x", "1", "no field 'x'"),
        ("train.steps", "0.5", "train.steps is 0.5"),
        ("train.batch_size", "0", "train.batch_size is 0. It should be greater than 0"),
        ("train.keep", "1", "train.keep is 1"),
        ("optimizer.learning_rate", "nan", "finite"),
        ("optimizer.name", "adan", "'adamw'"),
        ("data.size", "1,2,3", "a height and a width"),
        ("data.size", "8", "data.size"),
        ("model.name", "sdd", "'sdd' is unknown"),
        ("model.backbone", "resnet19", "Did you mean 'resnet18'"),
        ("model.backbone", "nowhere.Net", "cannot import"),
        ("model.neck", "{'name': 'fpn', 'chanels': 3}", "model.neck.*Did you mean 'channels'"),
        ("model.neck.channels", "-1", "model.neck.channels is -1"),
        ("model.nms.iou_threshold", "50", "less than or equal to 1"),
        ("model.style.dtype", "half", "bfloat16"),
        ("train", "3", "config.train is 3"),
    ],
)
def test_a_wrong_field_or_value_is_named(field, text, message):
    with pytest.raises(UserError, match=message):
        load_config("ssd", {field: text})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines no get_config"),
        ("def get_config():\n  1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config(:", "SyntaxError"),
        ("def get_config(): pass", "must return"),
    ],
)
def test_a_faulty_config_file(source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(write(tmp_path / "mine.py", source))


def test_a_config_written_from_the_defaults():
    config = jaxdet.default_config()
    config.model.neck = "fpn"
    config.data.size = 128
    assert (complete(config).model.neck.channels, complete(config).data.size) == (256, (128, 128))


def test_the_manual_names_every_field():
    manual, config = (ROOT / "docs/configs.md").read_text(), as_plain(load_config("ssd"))
    fields = [f"{name}.{key}" for name in config if name != "seed" for key in config[name]]
    assert [field for field in fields if f"`{field}`" not in manual] == []
