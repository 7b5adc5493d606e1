"""Whole models, resizers, schedules and optimisers against what the TF API computed."""

import functools
import json

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jaxdet
from jaxdet import detectors
from jaxdet.data import canvases, loader
from jaxdet.data.dataset import Example
from jaxdet.interop.tfod import layers
from jaxdet.interop.tfod.checkpoint import Checkpoint
from jaxdet.interop.tfod.pipeline import Pipeline
from jaxdet.interop.tfod.weights import mapped
from jaxdet.nets.backbones.base import luminance
from jaxdet.structs import Instances
from jaxdet.tracing import abstract_variables
from jaxdet.training import optimizer
from jaxdet.transfer import check_fit
from tests.golden.tfod.seeded import inputs
from tests.references import GOLDEN, lacking, recorded, tfod_cases, xyxy
from tests.samples import write

pytestmark = pytest.mark.reference
close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
TERMS = {
    "Loss/localization_loss": "box",
    "Loss/classification_loss": "class",
    "Loss/regularization_loss": "regularization",
    "Loss/RPNLoss/localization_loss": "rpn_box",
    "Loss/RPNLoss/objectness_loss": "rpn_class",
    "Loss/BoxClassifierLoss/localization_loss": "box",
    "Loss/BoxClassifierLoss/classification_loss": "class",
    "Loss/BoxClassifierLoss/mask_loss": "mask",
}
MODELS = sorted({"ssd_mobilenet_v2", *(path.name for path in recorded("tfod/models").iterdir())})


def translated(text, folder, **overrides):
    return jaxdet.load_config(write(folder / "pipeline.config", text), overrides)


def batch_of(config, images, boxes, labels, masks=None):
    """`boxes` are the TF API's: shares of the image, with y first."""
    items = []
    for image, own, classes in zip(images, boxes, labels, strict=True):
        truth = Instances.of(xyxy(own) * (image.shape[1::-1] * 2), classes, masks=masks)
        canvas = canvases.canvas_for(image.shape[:2], config.data, pad_to=config.data.buckets and 1)
        items.append(loader.place(Example("", image, truth), config.data, canvas)[0])
    return loader.collate(items, 8, len(items))


def run(detector, variables, batch, train):
    """Its outputs, new state and loss terms."""
    moment = dict(step=0, key=jax.random.key(0))
    outputs, state = detector.apply(
        variables, batch.images, batch.sizes, train=train, truth=batch.truth, **moment
    )
    return (
        outputs,
        state,
        detector.loss(outputs, batch.truth, params=variables["params"], **moment)[0],
    )


def assert_losses(terms, expected, rtol):
    assert {TERMS[name] for name in expected} <= set(terms)
    for name, value in expected.items():
        np.testing.assert_allclose(terms[TERMS[name]], value, rtol=rtol, err_msg=name)


@functools.cache
def reference_model(name, config="pipeline.config"):
    if not (folder := recorded(f"tfod/models/{name}")).is_dir():
        lacking(f"{name} is absent; set JAXDET_TEST_DATA to the folder that holds reference/tfod")
    model = jaxdet.load(folder / config, weights=folder / "checkpoint/ckpt-0")
    arrays = dict(np.load(folder / "expected.npz"))
    boxes, labels = (
        [rows[:count] for rows, count in zip(arrays[key], arrays["num_gt"], strict=True)]
        for key in ("gt_boxes", "gt_classes")
    )
    batch = batch_of(model.config, arrays["images"], boxes, [ids - 1 for ids in labels])
    return model, batch, arrays, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in MODELS]
)
class TestReferenceModels:
    def test_predictions_and_losses(self, name):
        model, batch, arrays, expected = reference_model(name)
        infer = jax.jit(functools.partial(run, model.detector, train=False))
        outputs, _, terms = infer(model.variables, batch)
        close(batch.images[:, ::7, ::7] * 2 / 255 - 1, arrays["preprocessed_every_7th"])
        close(xyxy(outputs.anchors[0]) / (model.config.data.size * 2), arrays["anchors"])
        close(xyxy(outputs.codes), arrays["box_encodings"])
        close(outputs.logits, arrays["class_predictions_with_background"])
        assert_losses(terms, expected["losses_inference_mode"], 1e-5)
        if mined := expected.get("losses_inference_mode_hard_mining"):
            other, *_ = reference_model(name, "pipeline_hard_mining.config")
            terms, _ = other.detector.loss(outputs, batch.truth, params=other.variables["params"])
            assert_losses(terms, mined, 1e-5)

    def test_detections(self, name):
        model, _, arrays, _ = reference_model(name)
        for i, found in enumerate(model.predict(arrays["images"])):
            count, size = int(arrays["num_detections"][i]), arrays["images"].shape[1:3]
            assert found.labels.tolist() == arrays["detection_classes"][i, :count].tolist()
            close(found.scores, arrays["detection_scores"][i, :count])
            close(xyxy(found.boxes) / (size * 2), arrays["detection_boxes"][i, :count])

    @pytest.mark.slow
    def test_a_pass_in_training(self, name):
        model, batch, arrays, expected = reference_model(name)

        def total(params, batch):
            _, state, terms = run(
                model.detector, model.variables | dict(params=params), batch, True
            )
            return sum(terms.values()), (state, terms)

        # A few ReLUs lie within rounding of their kinks, and each moves the gradient by up to 1%.
        # Which side a processor takes is chance, so the pixels are shaken in their last bits.
        step, rng = jax.jit(jax.grad(total, has_aux=True)), np.random.default_rng(0)
        first = arrays["train/grad_Conv1_kernel"]
        for noise in [0] + [1e-5] * 20:
            images = batch.images + rng.normal(0, noise, batch.images.shape).astype("f4")
            gradient, (state, terms) = step(model.variables["params"], batch.replace(images=images))
            error = abs(gradient["backbone"]["stem"]["conv"]["kernel"] - first).max()
            if error < 1e-3 * abs(first).max():
                break
        assert error < 1e-3 * abs(first).max()
        losses = dict(expected["losses_training_mode"])
        np.testing.assert_allclose(sum(terms.values()), losses.pop("Loss/total_loss"), rtol=1e-3)
        assert_losses(terms, losses, 1e-3)
        norm = expected["gradient_global_norm_training_mode"]
        np.testing.assert_allclose(optax.tree.norm(gradient), norm, rtol=1e-3)
        stats = state["batch_stats"]["backbone"]
        for layer, ours in (
            ("bn_Conv1", stats["stem"]),
            ("block_16_project_BN", stats["block6_0"]["project"]),
        ):
            close(ours["norm"]["mean"], arrays[f"train/{layer}/moving_mean"], atol=1e-5)
            close(ours["norm"]["var"], arrays[f"train/{layer}/moving_variance"], atol=1e-5)

    def test_the_checkpoint_holds_the_listed_sums(self, name):
        reference_model(name)
        folder = recorded(f"tfod/models/{name}")
        stored = Checkpoint(folder / "checkpoint/ckpt-0.index")
        listed = json.loads((folder / "variables.json").read_text())["variables"]
        listed = [row for row in listed if row[1] != "save_counter"]
        assert set(stored) == {row[1] for row in listed}
        for _, keras_name, shape, total, _ in listed:
            assert list(stored[keras_name].shape) == shape
            np.testing.assert_allclose(stored[keras_name].sum(dtype=float), total, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "path", sorted(recorded("tfod/variables").glob("*.json")), ids=lambda path: path.stem
)
def test_every_variable_of_a_zoo_model_has_its_place(path, tmp_path):
    listing = json.loads(path.read_text())
    text = listing["model_config"]
    config = translated(text if text.startswith("model") else f"model {{ {text} }}", tmp_path)
    stored = {row[-2]: np.zeros(row[-1], "f4") for row in listing["variables"]}
    assert len(stored) == len(listing["variables"])
    weights = mapped(stored, config.init.system == "tf2", config, path.stem, whole=True)
    check_fit(weights, abstract_variables(config, detectors.build(config, 90)))
    assert sorted(weights.sources.values()) == sorted(stored)
    assert sum(x.size for x in flatten_dict(weights.variables).values()) == listing["num_values"]


def seeded_model(name, folder):
    arrays = dict(np.load(GOLDEN / f"tfod/seeded/{name}.npz"))
    listing = json.loads(arrays.pop("variables").tobytes())
    config = translated(inputs.CONFIGS[name], folder)
    if (
        name.startswith("tf2") and "rcnn" in name
    ):  # Keras forgets to hand fc_hyperparams to its layers.
        config.train.l2 = tuple(rule for rule in config.train.l2 if rule[0] != "head/*kernel")
    stored = {name: inputs.weights(name, shape) for name, shape in listing.items()}
    weights = mapped(stored, name.startswith("tf2"), config, name, whole=True)
    detector = detectors.build(config, 3)
    check_fit(weights, abstract_variables(config, detector))
    masks = np.broadcast_to(np.where(np.arange(57) < 38, 255, 0).astype("u1"), (3, 57, 57))
    batch = batch_of(config, [inputs.image()], [inputs.BOXES], [inputs.LABELS], masks)
    return detector, weights.variables, batch, arrays


@pytest.mark.slow
@pytest.mark.parametrize("name", inputs.CONFIGS)
def test_a_model_with_seeded_weights(name, tmp_path):
    detector, variables, batch, arrays = seeded_model(name, tmp_path)
    losses = {key: value for key, value in arrays.items() if key in TERMS}

    @jax.jit
    def everything(variables, batch):
        outputs, _, terms = run(detector, variables, batch, False)
        terms = run(detector, variables, batch, True)[2] if "rcnn" in name else terms
        return outputs, detector.decode(outputs, batch.sizes).take(0), terms

    outputs, found, terms = everything(variables, batch)
    if "ssd" in name:
        atol = 1e-4 if "resnet" in name else 5e-6  # Little of the image reaches a thin one's end.
        close(xyxy(outputs.codes[0, ::7]), arrays["box_encodings"], atol=atol)
        close(outputs.logits[0, ::7], arrays["class_predictions_with_background"], atol=atol)
    close(found.scores, arrays["detection_scores"])
    assert found.labels.tolist() == arrays["detection_classes"].tolist()
    close(xyxy(found.boxes) / np.tile(batch.sizes[0], 2), arrays["detection_boxes"])
    if "mask" in name:
        close(jax.nn.sigmoid(outputs.logits[0]), arrays["detection_masks"])
        # A target here is the share of its cell that the object covers, and there a sample.
        np.testing.assert_allclose(
            terms["mask"], losses.pop("Loss/BoxClassifierLoss/mask_loss"), 0.03
        )
    assert_losses(terms, losses, 1e-4)


@tfod_cases("resizers")
def test_resizers(case, arrays, tmp_path):
    config = translated(inputs.CONFIGS["tf1_ssd_resnet50_fpn"], tmp_path).unlock()
    fields = Pipeline(
        write(tmp_path / "a", f"model {{ ssd {{ image_resizer {{ {case['config']} }} }} }}")
    )
    layers.read_resizer(config, fields.root.model.ssd.image_resizer, True)
    data = config.data
    if "input_hw" in arrays:
        sizes = [canvases.placement(size, data).resized for size in arrays["input_hw"].tolist()]
        np.testing.assert_array_equal(sizes, arrays["output_hw"])
        return
    size = arrays["image"].shape[:2]
    placement = canvases.placement(size, data, canvases.canvas_for(size, data, pad_to=1))
    image = placement.place_image(arrays["image"])
    image = luminance(image) if config.model.backbone.greyscale else image
    close(image, arrays["resized"], atol=1e-3)
    assert placement.size == tuple(arrays["true_shape"][:2])


def with_optimizer(text, folder):
    model = inputs.CONFIGS["tf1_ssd_mobilenet_v1"]
    return translated(f"{model} train_config {{ num_steps: 9 optimizer {{ {text} }} }}", folder)


@tfod_cases("learning_rates")
def test_learning_rates(case, arrays, tmp_path):
    config = with_optimizer(f"adam_optimizer {{ learning_rate {{ {case['config']} }} }}", tmp_path)
    shares = jax.vmap(optimizer.schedule(config))(arrays["steps"].astype(np.int32))
    close(config.optimizer.learning_rate * shares, arrays["learning_rate"], rtol=1e-5, atol=1e-8)


@tfod_cases("optimizers")
def test_optimizers_follow_tf1(case, arrays, tmp_path):
    rule, params = optimizer.build(with_optimizer(case["config"], tmp_path)), arrays["initial"]
    state, update = rule.init(params), jax.jit(rule.update)
    for gradient, expected in zip(arrays["gradients"], arrays["params_tf1"], strict=True):
        change, state = update(gradient, state, params)
        close(params := params + change, expected, rtol=1e-5, atol=1e-5)
