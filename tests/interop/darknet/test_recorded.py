"""Layers, losses, decoding and training, against values that Darknet computed."""

import functools
import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import jaxdet
from jaxdet import Batch, Instances, detectors
from jaxdet.data import canvases
from jaxdet.detectors.yolo import Outputs
from jaxdet.detectors.yolo.network import Network, heads_of
from jaxdet.training import optimizer, start
from jaxdet.training.step import make_step
from tests.references import assert_agrees, darknet_cases, recorded
from tests.samples import write

ONE = {"train.gpus": 1}


def nhwc(x):
    return x.reshape(*x.shape, *(1,) * (4 - x.ndim)).transpose(0, 2, 3, 1)


def like(ours, theirs):
    """In Darknet's layout."""
    return np.asarray(ours).transpose(0, 3, 1, 2).reshape(theirs.shape)


def corners(boxes):
    return np.concatenate([boxes[..., :2] + s * boxes[..., 2:4] / 2 for s in (-1, 1)], -1)


def truth_of(rows, size):
    """Darknet's rows as ours. Its list ends at x = 0, and a huge x marks a label with no box."""
    boxless, scale = rows[..., 0] > 1e5, np.tile(size[::-1], 2)
    boxes = np.where(boxless[..., None], (0, 0, 1, 1), corners(rows)) * scale
    valid = (rows[..., 0] != 0).cumprod(-1) > 0
    return Instances(np.float32(boxes), np.int32(rows[..., 4]), valid, ignore=boxless)


def rows_of(cells):
    """From the truth of `[detection]`, which has a row for each cell."""
    side = round(cells.shape[1] ** 0.5)
    places = np.indices((side, side))[::-1].reshape(2, -1).T
    centers, labels = (places + cells[..., -4:-2]) / side, cells[..., 1:-4].argmax(-1)
    return np.dstack([centers, cells[..., -2:], labels])


@darknet_cases("forward/*.weights", "alexeyab/*.weights")
def test_every_layer(path):
    model, arrays = (
        jaxdet.load(path.with_suffix(".cfg"), weights=path),
        np.load(path.with_suffix(".npz")),
    )
    run = jax.jit(Network(model.config.model, len(model.class_names)).apply, static_argnums=2)
    outputs = run(model.variables, 255 * nhwc(arrays["input"]), False)[1:]
    prefix = "gpu_rule_" * ("gpu_rule_layer_00" in arrays)  # On a CPU, Darknet ignores `binary`.
    assert len(outputs) == sum(name.startswith("layer_") for name in arrays)
    for index, ours in enumerate(outputs):
        theirs = arrays[f"{prefix}layer_{index:02}"]
        assert_agrees(like(ours, theirs), theirs)


@darknet_cases("loss/*.npz", "alexeyab/loss_*.npz")
def test_the_loss_and_its_gradient(path):
    arrays = np.load(path)
    count, seen = len(arrays["input"]), int(arrays["seen"])
    config = jaxdet.load_config(path.with_suffix(".cfg"), ONE | {"train.seen": seen - count})
    size, rows, x = config.data.size, arrays["truth"], nhwc(arrays["input"])
    if config.model.layers[-1]["name"] == "detection":
        truth = truth_of(rows_of(rows), size).replace(valid=rows[..., 0] > 0)
    else:
        truth = truth_of(rows, size)
    detector, [head] = (
        detectors.build(config, config.init.classes),
        heads_of(config.model.layers).values(),
    )

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def cost(x):
        terms, _ = detector.loss(Outputs((x,), size), truth, step=0, key=jax.random.key(0))
        return count * sum(terms.values()), jax.vmap(head.activate)(x)

    (value, output), gradient = cost(x)
    assert_agrees(like(output, arrays["output"]), arrays["output"])
    assert_agrees(-like(gradient, arrays["input_delta"]), arrays["input_delta"])
    assert_agrees(value, arrays["cost"])


def assert_same_detections(found, arrays, scores):
    """Ours are clipped to the image, and so are the recorded ones here."""
    width, height = arrays["image_wh"]
    boxes = corners(arrays["boxes"]) * ((width, height) * 2 if arrays["relative"] else 1)
    boxes = boxes.clip(0, (width, height) * 2)
    rows, labels = np.nonzero(scores * (boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True))
    assert len(found.labels) == len(rows) > 0
    ours = np.column_stack([found.labels, found.scores, found.boxes / max(width, height)])
    theirs = np.column_stack([labels, scores[rows, labels], boxes[rows] / max(width, height)])
    _, order = linear_sum_assignment(cdist(ours, theirs))  # Near ties may come in either order.
    np.testing.assert_allclose(ours, theirs[order], rtol=0, atol=1e-4)


def limits(arrays, suppress):
    iou = float(arrays["nms"]) if suppress else 1
    return {"model.nms": dict(score_threshold=float(arrays["thresh"]), iou_threshold=iou)}


@darknet_cases("decode/*__*.npz")
@pytest.mark.parametrize("key", ["prob", "prob_nms"])
def test_decoding(path, key):
    arrays, cfg = np.load(path), path.with_name(path.name.partition("__")[0] + ".cfg")
    config = jaxdet.load_config(cfg, limits(arrays, key == "prob_nms"))
    if "hier_thresh" in (head := config.model.layers[-1]):
        head["hier_thresh"] = float(arrays["hier_thresh"])
    decode = jax.jit(detectors.build(config, config.init.classes).decode)
    found = jax.device_get(decode(Outputs((nhwc(arrays["input"]),), config.data.size), None))
    placement = canvases.placement(tuple(arrays["image_wh"][::-1]), config.data)
    assert_same_detections(placement.restore(found.take(0)), arrays, arrays[key])


@darknet_cases("decode/end_to_end_*.npz")
def test_from_the_image_to_its_detections(path):
    arrays, net = (
        np.load(path),
        path.parent.parent / "forward" / path.stem.removeprefix("end_to_end_"),
    )
    model = jaxdet.load(f"{net}.cfg", weights=f"{net}.weights", overrides=limits(arrays, True))
    image = 255 * arrays["image"].transpose(1, 2, 0)  # Not whole levels, which `predict` takes.
    placement = canvases.placement(image.shape[:2], model.config.data)

    @jax.jit
    def detect(images):
        outputs, _ = model.detector.apply(model.variables, images, None, train=False)
        return model.detector.decode(outputs, None)

    found = jax.device_get(detect(placement.place_image(image)[None]))
    assert_same_detections(placement.restore(found.take(0)), arrays, arrays["prob_nms"])


@darknet_cases("decode/image_ops.npz", "decode/resize_last_row.npz")
def test_resizing(path):
    arrays, data = np.load(path), jaxdet.load_config("yolo:v2_tiny").data
    for name in (name for name in arrays if name.startswith(("resize", "letterbox"))):
        theirs, image = (np.ones(3) * arrays[key].transpose(1, 2, 0) for key in (name, "image"))
        data.update(size=theirs.shape[:2], resize="stretch" if "resize" in name else "letterbox")
        ours = canvases.placement(image.shape[:2], data).place_image(255 * image) / 255
        if name == "resized":  # Exempt: a rounding error blackens Darknet's last row.
            assert_agrees(ours[-1, [0, -1]], image[-1, [0, -1]])
            ours, theirs = ours[:-1], theirs[:-1]
        assert_agrees(ours, theirs)


@darknet_cases("train/*.npz")
def test_three_training_steps(path):
    arrays, stem = np.load(path), path.with_suffix("")
    model = jaxdet.load(f"{stem}.cfg", weights=f"{stem}_step0.weights", overrides=ONE)
    config, size = model.config, model.config.data.size
    config.train.seen = config.model.header[-1]
    step = make_step(config, detectors.build(config, len(model.class_names)))
    state = start.placed(config, model.variables)
    for done, parts in enumerate(zip(arrays["images_u8"], arrays["truth"], strict=True)):
        # Our parts take the images in turns.
        images, rows = (np.concatenate(x.swapaxes(0, 1)) for x in parts)
        batch = Batch(nhwc(images), np.tile(size, (len(images), 1)), truth_of(rows, size))
        state, metrics = step(state, batch)
        assert metrics["learning_rate"] == pytest.approx(arrays["learning_rate"][done])
        assert metrics["loss"] == pytest.approx(arrays["cost"][done].sum() / len(images), rel=3e-3)
        theirs = jaxdet.load(f"{stem}.cfg", weights=f"{stem}_step{done + 1}.weights").variables
        for name, ours in flatten_dict(state.variables).items():
            np.testing.assert_allclose(ours, flatten_dict(theirs)[name], 0, 3e-3, err_msg=str(name))


@pytest.mark.reference
@pytest.mark.parametrize(
    "case",
    json.loads(recorded("darknet/train/learning_rates.json").read_text()),
    ids=lambda case: case["net"]["policy"],
)
def test_learning_rates(case, tmp_path):
    net, t, rates = case["net"], np.array(case["iteration"]), np.array(case["rate"])
    keys = "".join(f"{key}={value}\n" for key, value in net.items())
    config = jaxdet.load_config(write(tmp_path / "a.cfg", f"[net]\ninputs=4\n{keys}[softmax]"), ONE)
    ours = config.optimizer.learning_rate * jax.jit(jax.vmap(optimizer.schedule(config)))(t - 1)
    # Exempt, both for Darknet's unsigned count: a sigmoid that is 0 before its step, and a negative
    # step that is never reached.
    if net["policy"] == "sigmoid":
        rates = np.where(rates, rates, 1e-3 / (1 + np.exp(net["gamma"] * (t - net["step"]))))
    if net.get("steps", "").startswith("-"):
        steps, scales = config.optimizer.policy.steps, config.optimizer.policy.scales
        rates *= np.where((t[:, None] >= steps) & (t >= net["burn_in"])[:, None], scales, 1).prod(1)
    np.testing.assert_allclose(ours, rates, rtol=1e-4, atol=1e-12)
