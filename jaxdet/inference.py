"""A detector with its variables: predicts on images, and scores itself on a dataset."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet import detectors, devices, evaluation, fusion, hosts
from jaxdet.config import protocols_of
from jaxdet.conventions import detection_limit
from jaxdet.data import canvases, loader, pasting, tiles
from jaxdet.data.dataset import Dataset
from jaxdet.data.masks import Rle
from jaxdet.data.prefetching import prefetched
from jaxdet.engine import Engine
from jaxdet.errors import UserError
from jaxdet.evaluation.coco import PROPOSAL_COUNTS, best_of_each_class
from jaxdet.evaluation.masks import MaskScores
from jaxdet.stitching import stitch
from jaxdet.structs import Instances, Scalars, Variables
from jaxdet.tracing import abstract_variables, blank_images


class Evaluation(NamedTuple):
    scores: dict[str, float]
    losses: dict[str, float]  # Each image's own loss, averaged; so no batch size changes it.
    detections: list[Instances]  # Without their masks.


class Model:
    """What `jaxdet.load` and `jaxdet.train` return.

    Attributes:
        config: The resolved `ConfigDict`. To change it, load again with `overrides`.
        variables: A plain pytree, with `params` and `batch_stats`.
        step: The training step that they are from.
        class_names: What the labels stand for.
        class_ids: Their ids in the training data, or numbers from 1.
        protocols: Those that `evaluate` scores by.
        detector: The four pure functions.
    """

    def __init__(self, config: ConfigDict, variables: Variables, step: int = 0) -> None:
        self.config, self.variables, self.step = config, variables, step
        self.class_names: tuple[str, ...] = config.data.class_names
        self.protocols = protocols_of(config)
        self.detector = detectors.build(copy.deepcopy(config), len(self.class_names))
        if config.model.get("proposals_only"):
            self.class_names = ("object",)
        ids, count = config.data.class_ids, len(self.class_names)
        self.class_ids = ids if len(ids) == count else tuple(range(1, 1 + count))
        self._engine = Engine(config, self.detector)

    def __repr__(self) -> str:
        return f"Model({self.config.model.name}, {len(self.class_names)} classes, step {self.step})"

    def _inference(self, objects: int) -> Callable[..., tuple[Instances, Scalars]]:
        variables = self._engine.prepared(self.variables)
        return functools.partial(self._engine.function(objects), variables, self.step)

    def max_detections(self, objects: int = 0) -> int:
        """The most that NMS keeps in an image or a tile, where one holds up to `objects`."""
        count = devices.round_up(1)
        images, sizes = blank_images(self.config).repeat(count, 0), np.zeros((count, 2), np.int32)
        known = self.variables or abstract_variables(self.config, self.detector)
        known = self._engine.prepared(known) if self.variables else known
        found, _ = self._engine.function(objects).eval_shape(known, self.step, images, sizes, None)
        return found.valid.shape[1]

    def predict(self, images: Iterable[np.ndarray], threshold: float = 0.0) -> list[Instances]:
        """Detections that score `threshold` or more, best first, in each image's own pixels.

        Images are uint8 RGB `[h, w, 3]`, of any sizes.
        """
        images, tiling = list(map(checked_image, images)), tiles.Tiling.of(self.config)
        covers = [tiles.cover(image.shape[:2], *tiling) for image in images]
        pieces = [tile.cut(image) for image, c in zip(images, covers, strict=True) for tile in c]
        results = (found.take(found.scores >= threshold) for found in self._averaged(pieces))
        return [stitch(cover, [next(results) for _ in cover]) for cover in covers]

    def paste(self, found: Instances, size: tuple[int, ...]) -> np.ndarray:
        """bool `[n, height, width]`: the masks of detections in an image of that size or shape."""
        bitmaps = np.zeros((len(found.labels), *size[:2]), bool)
        for bitmap, patch in zip(bitmaps, self._patches(found, size), strict=True):
            bitmap[patch.window] = patch.inside
        return bitmaps

    def rles(self, found: Instances, size: tuple[int, ...]) -> list[Rle]:
        """The same masks as COCO's run lengths, which take no memory for the rest of the image."""
        return [patch.rle((size[0], size[1])) for patch in self._patches(found, size)]

    def _patches(self, found: Instances, size: tuple[int, ...]) -> Iterator[pasting.Patch]:
        if found.masks is None:
            raise UserError("These detections have no masks. Mask R-CNN predicts them.")
        return pasting.patches(found, (size[0], size[1]), self.config.data.paste)

    def _averaged(self, images: list[np.ndarray], objects: int = 0) -> list[Instances]:
        """Over the views that `eval.scales` and `eval.flip` ask for."""
        config, views = self.config, []
        sized = (canvases.scaled(config.data, factor) for factor in config.eval.scales or [1])
        for data in {data.size: data for data in sized}.values():
            views.append(self._detect(images, data, objects))
            if config.eval.flip:
                mirrored = self._detect([image[:, ::-1] for image in images], data, objects)
                pairs = zip(mirrored, images, strict=True)
                views.append([fusion.unmirrored(f, image.shape[1], config) for f, image in pairs])
        return views[0] if len(views) == 1 else list(map(fusion.fuse, zip(*views, strict=True)))

    def _detect(self, images: list[np.ndarray], data: ConfigDict, objects: int) -> list[Instances]:
        settings, infer, results = self.config.eval, self._inference(objects), {}
        groups = canvases.grouped([image.shape[:2] for image in images], data, settings.pad_to)
        for canvas, members in groups.items():
            # Powers of two keep the compiled shapes few.
            size = devices.round_up(min(settings.batch_size, 1 << (len(members) - 1).bit_length()))
            for chunk in np.split(members, range(size, len(members), size)):
                placements = [canvases.placement(images[i].shape[:2], data, canvas) for i in chunk]
                pixels = [p.place_image(images[i]) for i, p in zip(chunk, placements, strict=True)]
                sizes = np.array([p.size for p in placements], np.int32)
                filled = np.arange(size).clip(0, len(chunk) - 1)
                batch = np.stack([pixels[i] for i in filled])
                found, _ = jax.device_get(infer(batch, sizes[filled], None))
                for row, (i, placement) in enumerate(zip(chunk, placements, strict=True)):
                    results[i] = placement.restore(found.take(row))
        return [results[i] for i in range(len(images))]

    def for_scoring(self, dataset: Dataset, title: str = "The dataset") -> Dataset:
        """With this model's classes. Proposals are to find the objects of any other class too."""
        names = self.config.data.class_names
        if self.protocols == ("proposals",):
            dataset = dataset.with_classes(
                names, dict.fromkeys({*dataset.class_names} - {*names}, names[0])
            )
        return dataset.for_scoring(names, title)

    def evaluate(
        self, dataset: Dataset, each: Callable[[int, Instances], None] | None = None
    ) -> Evaluation:
        """Score every image of a dataset once, by the config's protocols. Classes match by name.

        Masks are scored and dropped image by image. `each` sees them before that: it is called with
        every image's index and detections, in any order.

        Several processes must all call this. Each takes a share of the images, which is all that
        its `each` sees, and gets the result for the whole.
        """
        if not isinstance(dataset, Dataset):
            raise UserError("evaluate takes a dataset: give it jaxdet.open_dataset(path, split).")
        class_names, settings = self.config.data.class_names, self.config.eval
        dataset = self.for_scoring(dataset)
        limit = settings.max_detections or detection_limit(dataset.most_objects())
        shares = hosts.on_each(lambda: self._evaluate_share(dataset, limit, each))
        truths = [dataset.truth(index) for index in range(len(dataset))]
        detections = [Instances(**fields) for share in shares for fields in share["found"]]
        scores = evaluation.score(
            truths, detections, class_names, self.protocols, settings.voc_iou, limit
        )
        masks = MaskScores(class_names, limit)
        for share in shares:
            masks.absorb(share["masks"])
        losses = [terms for share in shares for terms in share["losses"]]
        means = {name: sum(t[name] for t in losses) / len(losses) for name in losses[0]}
        return Evaluation(scores | masks.scores(), means, detections)

    @devices.explaining_memory(lambda: "Lower eval.batch_size. A run resumes with any value of it.")
    def _evaluate_share(
        self, dataset: Dataset, limit: int, each: Callable[[int, Instances], None] | None
    ) -> dict[str, Any]:
        settings, objects = self.config.eval, dataset.most_objects()
        most = max(limit, *PROPOSAL_COUNTS) if "proposals" in self.protocols else limit
        own, masks = hosts.share(len(dataset)), MaskScores(self.config.data.class_names, limit)
        kept, losses = {}, list[dict[str, float]]()
        rows = self._views(dataset, own) if own else ()
        for index, group in itertools.groupby(rows, key=lambda row: row[0].image):
            views, parts, terms = zip(*group, strict=True)
            if settings.flip or settings.scales:  # The losses stay those of the plain view.
                image = dataset.records[index].pixels()
                parts = (*self._averaged([v.tile.cut(image) for v in views], objects),)
            found = stitch([view.tile for view in views], parts)
            found = best_of_each_class(found, most) if len(views) > 1 else found
            if found.masks is not None and dataset.has_masks:
                rles = self.rles(found, dataset.records[index].size)
                masks.add(index, *dataset.outlined_truth(index), found, rles)
            if each:
                each(index, found)
            kept[index] = vars(found.replace(masks=None))
            losses += terms
        return dict(found=[kept[index] for index in own], losses=losses, masks=masks.verdicts())

    def _views(
        self, dataset: Dataset, indices: range
    ) -> Iterator[tuple[loader.View, Instances, dict[str, float]]]:
        """Each of those images or their tiles, with its detections and its losses."""
        data, infer = self.config.data, self._inference(dataset.most_objects())
        size = devices.round_up(self.config.eval.batch_size)
        pad_to, tiling = self.config.eval.pad_to, tiles.Tiling.of(self.config)
        batches = loader.eval_batches(dataset, data, size, pad_to, tiling, indices)
        with prefetched(batches, data) as stream:
            for batch, views in stream:
                found, losses = jax.device_get(infer(batch.images, batch.sizes, batch.truth))
                for i, view in enumerate(views):
                    terms = {name: float(values[i]) for name, values in losses.items()}
                    yield view, view.placement.restore(found.take(i)), terms


def restyled(model: Model, **style: Any) -> Model:
    """The same weights, with those fields of `Style` in every part of the network."""
    config = copy.deepcopy(model.config)
    for section in [key for key in config.model if key.endswith("style")]:
        config.model[section] = {**config.model[section], **style}
    return Model(config, model.variables, model.step)


def checked_image(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or image.size == 0:
        raise UserError(
            f"predict takes a list of uint8 RGB images [h, w, 3], "
            f"but one is {image.dtype} {list(image.shape)}."
        )
    return image
