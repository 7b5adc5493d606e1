"""jaxdet's side of the races of whole models, with the weights that the peer wrote."""

import functools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util
from ml_collections import ConfigDict

import jaxdet
from experiments.benchmarks import inputs
from jaxdet import Batch, Instances, detectors, devices
from jaxdet.detectors import ssd
from jaxdet.inference import restyled
from jaxdet.nets.layers import BatchNorm, Conv
from jaxdet.runtime import tune_process
from jaxdet.tracing import abstract_variables, blank_images
from jaxdet.training import start
from jaxdet.training.step import abstract_state, make_step

VERSION = "jaxdet"
_TORCH_NAMES = dict(kernel="weight", scale="weight", mean="running_mean", var="running_var")
_SGD = dict(name="sgd", learning_rate=0, weight_decay=1e-4, clip_norm=0)


def device_peak() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def machine() -> Callable[[], dict[str, Any]]:
    """A processor goes by the name that Linux has for it."""
    device, info = jax.devices()[0], Path("/proc/cpuinfo").read_text()
    names = re.findall(r"model name\s*: (.*)", info) if device.platform == "cpu" else []
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    kind = [*names, device.device_kind][0]
    return lambda: dict(
        is_gpu=device.platform == "gpu", kind=kind, jax=jax.__version__, memory=memory
    )


def batch_of(scenes: inputs.Scenes, mask_side: int = 0) -> Batch:
    shape = scenes.labels.shape
    truth = Instances(scenes.boxes, scenes.labels, np.ones(shape, bool))
    if mask_side:
        half = np.repeat(np.array([255, 0], np.uint8), mask_side // 2)
        truth = truth.replace(masks=np.tile(half, (*shape, mask_side, 1)))
    return Batch(scenes.images, np.full((shape[0], 2), scenes.images.shape[1:3], np.int32), truth)


def _ssdlite_variables(config: ConfigDict, arrays: dict[str, np.ndarray]) -> dict:
    """The peer's layers are named another way, but run in the order of ours."""
    detector, order = detectors.build(config, len(config.data.class_names)), dict[tuple, None]()

    def note(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(context.module, Conv | BatchNorm):
            order[context.module.path] = None
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        paths = traverse_util.flatten_dict(abstract_variables(config, detector))
    theirs = dict.fromkeys(key.rpartition(".")[0] for key in arrays)
    layers = dict(zip(order, sorted(theirs, key=lambda x: "classification" in x), strict=True))
    found = {p: arrays[f"{layers[p[1:-1]]}.{_TORCH_NAMES.get(p[-1], p[-1])}"] for p in paths}
    found = {p: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for p, x in found.items()}
    return jax.device_put(traverse_util.unflatten_dict(found))


def _loaded(
    name: str, size: list[int], classes: int, folder: str, dtype: str, threshold: float = 0.05
) -> jaxdet.Model:
    tune_process()
    fields = {
        "data.size": tuple(size),
        "init.backbone": "",
        "model.nms.score_threshold": threshold,
        "model.style": dict(dtype=dtype, norm_epsilon=1e-5),
        "optimizer": _SGD,
        "train.steps": 1000,
        "eval.batch_size": 8,
    }
    stored = Path(folder, f"{name}.npz")
    if name == "ssd":
        config = jaxdet.load_config("ssd:ssdlite", fields | {"model.mining.min_negatives": 0})
        config.data.class_names = tuple(map(str, range(classes)))
        return jaxdet.Model(config, _ssdlite_variables(config, dict(np.load(stored))))
    weights = stored.with_suffix(".safetensors")
    return jaxdet.load(f"{name}:torchvision", weights=weights, overrides=fields)


def as_safetensors(name: str, folder: str) -> Callable[[], None]:
    """The peer's weights, in a format that its environment cannot write."""
    path = Path(folder, f"{name}.npz")
    return lambda: safetensors.numpy.save_file({**np.load(path)}, path.with_suffix(".safetensors"))


def _plain(found: Instances) -> dict[str, Any]:
    return dict(boxes=found.boxes, scores=found.scores, labels=found.labels)


def infer(batch: int, **case: Any) -> Callable[[], list]:
    """From uint8 images on the host to each one's detections there, with full-size masks."""
    model = _loaded(**case)
    images = inputs.scenes(batch, case["size"], case["classes"]).images

    def plain(found: Instances) -> dict[str, Any]:
        if found.masks is None:
            return _plain(found)
        return _plain(found) | dict(mask=model.paste(found, case["size"])[0].sum())

    return lambda: list(map(plain, model.predict(images)))


def _batch_for(config: ConfigDict, batch: int, classes: int, objects: int = 8) -> Batch:
    scenes = inputs.scenes(batch, config.data.size, classes, objects)
    return batch_of(scenes, config.data.mask_side if config.data.masks else 0)


def _stepping(config: ConfigDict, variables: dict, batch: Batch) -> Callable[[], dict]:
    step = make_step(config, detectors.build(config, len(config.data.class_names)))
    state, placed = start.placed(config, variables), jax.device_put(batch, devices.by_image())

    def run() -> dict:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, placed))
        return metrics

    return run


def train(batch: int, **case: Any) -> Callable[[], dict]:
    """A step on a batch that is on the device. At a rate of 0 it does all its work, in place."""
    model = _loaded(**case)
    return _stepping(
        model.config, model.variables, _batch_for(model.config, batch, case["classes"])
    )


def default_step(batch: int = 8, classes: int = 8, objects: int = 32) -> Callable[[], dict]:
    """The default SSD's, from random weights."""
    tune_process()
    config = jaxdet.load_config("ssd", {"data.size": (256, 320), "train.steps": 1000})
    config.data.class_names = tuple(map(str, range(classes)))
    variables = start.initial_variables(config, detectors.build(config, classes))
    return _stepping(config, variables, _batch_for(config, batch, classes, objects))


def flops(job: str, batch: int, **case: Any) -> Callable[[], float]:
    """Of the plain forms, as XLA's CPU client counts them before it compiles."""
    model = restyled(_loaded(**case), tuned=False)
    config, detector = model.config, model.detector
    data = _batch_for(config, batch, case["classes"])
    state = abstract_state(config, detector)
    forward = functools.partial(detector.apply, train=False, step=0, key=jax.random.key(0))
    with jax.default_device(jax.devices("cpu")[0]):
        if job == "train":
            lowered = jax.jit(make_step(config, detector).__wrapped__).lower(state, data)
        else:
            lowered = jax.jit(forward).lower(state.variables, data.images, data.sizes)
    return lambda: cast(dict, lowered.cost_analysis())["flops"]


def peak_flops(dtype: str) -> Callable[[], float]:
    """A second, in the best of ten large matrix products."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x, product = jax.random.normal(jax.random.key(0), (side, side), dtype), jax.jit(jnp.dot)

    def rate() -> float:
        begin = time.perf_counter()
        product(x, x).block_until_ready()
        return 2 * side**3 / (time.perf_counter() - begin)

    return lambda: max(rate() for _ in range(10))


def _ssd300(batch: int, classes: int) -> tuple[jaxdet.Detector, ssd.Outputs]:
    tune_process()
    config = jaxdet.load_config("ssd:torchvision")
    detector, cells = detectors.build(config, classes), ssd.anchor_grids(config)
    levels = ssd.ANCHORS.bind(config.model.anchors)(*cells, blank_images(config).shape[1:3])
    codes, logits = inputs.head_outputs(batch, classes)
    anchors = np.concatenate([level.reshape(-1, 4) for level in levels])
    arrays = jax.device_put((codes, logits, np.broadcast_to(anchors, codes.shape)))
    return detector, ssd.Outputs(*arrays)


def loss(batch: int, classes: int) -> Callable[[], list[float]]:
    """SSD300's matching, mining and loss, with the gradient for the head's outputs."""
    detector, outputs = _ssd300(batch, classes)
    truth = jax.device_put(batch_of(inputs.scenes(batch, (300, 300), classes)).truth)

    @devices.jit
    def gradients(outputs: ssd.Outputs, truth: Instances) -> tuple[jax.Array, tuple]:
        def total(codes: jax.Array, logits: jax.Array) -> jax.Array:
            terms, _ = detector.loss(outputs.replace(codes=codes, logits=logits), truth)
            return terms["class"] + terms["box"]

        return jax.value_and_grad(total, (0, 1))(outputs.codes, outputs.logits)

    def run() -> list[float]:
        value, both = gradients(outputs, truth)
        return [float(value), *(float(jnp.linalg.norm(gradient[0])) for gradient in both)]

    return run


def post_process(batch: int, classes: int) -> Callable[[], list]:
    """SSD300's softmax, decoding, top 400 of each class and NMS."""
    detector, outputs = _ssd300(batch, classes)
    decode, sizes = devices.jit(detector.decode), np.full((batch, 2), 300)

    def run() -> list[dict[str, Any]]:
        found = jax.device_get(decode(outputs, sizes))
        return [_plain(found.take(i).take(found.valid[i])) for i in range(batch)]

    return run
