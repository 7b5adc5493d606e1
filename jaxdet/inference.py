"""A detector with its variables: predicts on images, and scores itself on a dataset."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from jaxdet import detectors, devices, evaluation
from jaxdet.conventions import detection_limit
from jaxdet.data import loader, tiles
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


def _compiled(detector: Detector) -> Any:
    # Each device works through its own images, so NMS gathers nothing from the others.
    whole, share = PartitionSpec(), devices.by_image().spec
    return jax.jit(
        jax.shard_map(
            functools.partial(_infer, detector),
            mesh=devices.mesh(),
            in_specs=(whole, whole, share, share, share),
            out_specs=share,
            check_vma=False,
        )
    )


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
        self._inferences = {detection_limit(config.data.max_objects): _compiled(self.detector)}

    def __repr__(self) -> str:
        return f"Model({self.config.model.name}, {len(self.class_names)} classes, step {self.step})"

    def _inference(self, objects: int = 0) -> Any:
        """For images that hold up to so many objects, which may be more than it was trained on."""
        limit = detection_limit(max(objects, self.config.data.max_objects))
        if limit not in self._inferences:
            config = copy.deepcopy(self.config)
            config.data.max_objects = objects
            self._inferences[limit] = _compiled(detectors.build(config, len(self.class_names)))
        return self._inferences[limit]

    def max_detections(self, objects: int = 0) -> int:
        """The most that NMS keeps in an image or a tile, where one holds up to `objects`."""
        count = devices.round_up(1)
        images, sizes = blank_images(self.config).repeat(count, 0), np.zeros((count, 2), np.int32)
        found, _ = self._inference(objects).eval_shape(
            self.variables, self.step, images, sizes, None
        )
        return found.valid.shape[1]

    def predict(self, images: Iterable[np.ndarray], threshold: float = 0.0) -> list[Instances]:
        """Detections that score `threshold` or more, best first, in each image's own pixels.

        Images are uint8 RGB `[h, w, 3]`, of any sizes.
        """
        images, size = list(map(_checked, images)), tiles.tile_size(self.config.data)
        covers = [tiles.cover(image.shape[:2], size) for image in images]
        pieces = [tile.cut(image) for image, c in zip(images, covers, strict=True) for tile in c]
        results = (found.take(found.scores >= threshold) for found in self._detect(pieces))
        return [tiles.merge(cover, [next(results) for _ in cover]) for cover in covers]

    def _detect(self, images: list[np.ndarray]) -> Iterator[Instances]:
        # Powers of two keep the compiled shapes few.
        data, most = self.config.data, self.config.eval.batch_size
        size = devices.round_up(min(most, 1 << (len(images) - 1).bit_length()))
        for start in range(0, len(images), size):
            chunk = images[start : start + size]
            placements = [Placement.of(image.shape[:2], data.size, data.resize) for image in chunk]
            pixels, sizes = np.zeros((size, *data.size, 3), np.uint8), np.zeros((size, 2), np.int32)
            for i, (image, placement) in enumerate(zip(chunk, placements, strict=True)):
                pixels[i], sizes[i] = placement.place_image(image), placement.size
            results = self._inference()(self.variables, self.step, pixels, sizes, None)
            found, _ = jax.device_get(results)
            yield from (placement.restore(found.take(i)) for i, placement in enumerate(placements))

    def evaluate(self, dataset: Dataset) -> Evaluation:
        """Score every image of a dataset once, by the config's protocols. Classes match by name."""
        if not isinstance(dataset, Dataset):
            raise UserError("evaluate takes a dataset: give it jaxdet.open_dataset(path, split).")
        dataset, settings = dataset.for_scoring(self.class_names), self.config.eval
        limit = settings.max_detections or detection_limit(dataset.most_objects())
        detections, totals, count = [], collections.defaultdict[str, float](float), 0
        for _, group in itertools.groupby(self._views(dataset), key=lambda row: row[0].image):
            views, parts, losses = zip(*group, strict=True)
            found = tiles.merge([view.tile for view in views], parts)
            detections.append(found.take(slice(limit)) if len(views) > 1 else found)
            for name in losses[0]:
                totals[name] += sum(terms[name] for terms in losses)
            count += len(views)
        truths = list(map(dataset.truth, range(len(dataset))))
        scores = evaluation.score(
            truths, detections, self.class_names, settings.protocols, settings.voc_iou, limit
        )
        return Evaluation(
            scores, {name: total / count for name, total in totals.items()}, detections
        )

    def _views(self, dataset: Dataset) -> Iterator[tuple[loader.View, Instances, dict[str, float]]]:
        """Each image or tile, with its detections and its losses."""
        data, infer = self.config.data, self._inference(dataset.most_objects())
        batches = loader.eval_batches(dataset, data, devices.round_up(self.config.eval.batch_size))
        with loader.prefetched(batches, data.workers) as stream:
            for batch, views in stream:
                results = infer(self.variables, self.step, batch.images, batch.sizes, batch.truth)
                found, losses = jax.device_get(results)
                for i, view in enumerate(views):
                    terms = {name: float(values[i]) for name, values in losses.items()}
                    yield view, view.placement.restore(found.take(i)), terms


def _checked(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or image.size == 0:
        raise UserError(
            f"predict takes a list of uint8 RGB images [h, w, 3], "
            f"but one is {image.dtype} {list(image.shape)}."
        )
    return image
