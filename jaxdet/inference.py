"""A detector with its variables: predicts on images, and scores itself on a dataset."""

import collections
import copy
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from jaxdet import detectors, devices, evaluation
from jaxdet.data import loader
from jaxdet.data.dataset import Dataset
from jaxdet.data.geometry import Placement
from jaxdet.errors import UserError
from jaxdet.structs import Detector, Instances, Scalars, Tensor, Variables


class Evaluation(NamedTuple):
    scores: dict[str, float]
    losses: dict[str, float]  # Each image's own loss, averaged; so no batch size changes it.
    detections: list[Instances]


def blank_images(config: ConfigDict) -> np.ndarray:
    """What `Detector.init` takes."""
    return np.zeros((1, *config.data.size, 3), np.uint8)


def abstract_variables(config: ConfigDict, detector: Detector) -> Variables:
    """The shapes and types of a detector's variables, without computing them."""
    return jax.eval_shape(detector.init, jax.random.key(0), blank_images(config))


def named_losses(terms: Scalars) -> Scalars:
    return {
        "loss": sum(terms.values(), jnp.zeros(())),
        **{f"loss/{name}": term for name, term in terms.items()},
    }


def _infer(
    detector: Detector,
    variables: Variables,
    step: Tensor,
    images: Tensor,
    sizes: Tensor,
    truth: Instances | None,
) -> tuple[Instances, Scalars]:
    """Detections and, given the truth, each image's losses."""
    key = jax.random.key(0)
    outputs, _ = detector.apply(
        variables, images, sizes, train=False, step=step, key=key, truth=truth
    )

    @jax.vmap
    def losses(*pair: Tensor) -> Scalars:
        alone = jax.tree.map(lambda x: x[None], pair)
        return named_losses(
            detector.loss(*alone, params=variables["params"], step=step, key=key)[0]
        )

    return detector.decode(outputs, sizes), {} if truth is None else losses(outputs, truth)


class Model:
    """What `jaxdet.load` and `jaxdet.train` return.

    Attributes:
        config: The resolved `ConfigDict`. To change it, load again with `overrides`.
        variables: A plain pytree, with `params` and `batch_stats`.
        step: The training step that they are from.
        class_names: What the labels stand for.
        detector: The four pure functions.
    """

    def __init__(self, config: ConfigDict, variables: Variables, step: int = 0) -> None:
        self.config, self.variables, self.step = config, variables, step
        self.class_names: tuple[str, ...] = config.data.class_names
        self.detector = detectors.build(copy.deepcopy(config), len(self.class_names))
        # Each device works through its own images, so NMS gathers nothing from the others.
        whole, share = PartitionSpec(), devices.by_image().spec
        self._infer = jax.jit(
            jax.shard_map(
                functools.partial(_infer, self.detector),
                mesh=devices.mesh(),
                in_specs=(whole, whole, share, share, share),
                out_specs=share,
                check_vma=False,
            )
        )

    def __repr__(self) -> str:
        return f"Model({self.config.model.name}, {len(self.class_names)} classes, step {self.step})"

    def predict(self, images: Iterable[np.ndarray], threshold: float = 0.0) -> list[Instances]:
        """Detections that score `threshold` or more, best first, in each image's own pixels.

        Images are uint8 RGB `[h, w, 3]`, of any sizes.
        """
        images, data, results = list(images), self.config.data, []
        # Powers of two keep the compiled shapes few.
        size = devices.round_up(
            min(self.config.eval.batch_size, 1 << (len(images) - 1).bit_length())
        )
        for start in range(0, len(images), size):
            chunk = [_checked(image) for image in images[start : start + size]]
            placements = [Placement.of(image.shape[:2], data.size, data.resize) for image in chunk]
            pixels, sizes = np.zeros((size, *data.size, 3), np.uint8), np.zeros((size, 2), np.int32)
            for i, (image, placement) in enumerate(zip(chunk, placements, strict=True)):
                pixels[i], sizes[i] = placement.place_image(image), placement.size
            found, _ = jax.device_get(self._infer(self.variables, self.step, pixels, sizes, None))
            results += [placement.restore(found.take(i)) for i, placement in enumerate(placements)]
        return [found.take(found.scores >= threshold) for found in results]

    def evaluate(self, dataset: Dataset) -> Evaluation:
        """Score every image of a dataset once, by the config's protocols. Classes match by name."""
        config = self.config
        dataset = dataset.for_scoring(self.class_names)
        batches = loader.eval_batches(
            dataset, config.data, devices.round_up(config.eval.batch_size)
        )
        detections, totals = [], collections.defaultdict[str, float](float)
        with loader.prefetched(batches, config.data.workers) as stream:
            for batch, placements in stream:
                results = self._infer(
                    self.variables, self.step, batch.images, batch.sizes, batch.truth
                )
                found, losses = jax.device_get(results)
                detections += [
                    placement.restore(found.take(i)) for i, placement in enumerate(placements)
                ]
                for name, values in losses.items():
                    totals[name] += float(values[: len(placements)].sum()) / len(dataset)
        truths = [record.truth for record in dataset.records]
        scores = evaluation.score(
            truths, detections, self.class_names, config.eval.protocols, config.eval.voc_iou
        )
        return Evaluation(scores, dict(totals), detections)


def _checked(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or image.size == 0:
        raise UserError(
            f"predict takes a list of uint8 RGB images [h, w, 3], "
            f"but one is {image.dtype} {list(image.shape)}."
        )
    return image
