"""A detector with its variables: predicts on images, and scores itself on a dataset."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from jaxdet import detectors, devices, evaluation, fusion, hosts
from jaxdet.config import protocols_of
from jaxdet.conventions import detection_limit
from jaxdet.data import canvases, loader, pasting, tiles
from jaxdet.data.dataset import Dataset
from jaxdet.data.masks import Rle
from jaxdet.data.prefetching import prefetched
from jaxdet.errors import UserError
from jaxdet.evaluation.coco import PROPOSAL_COUNTS, best_of_each_class
from jaxdet.evaluation.masks import MaskScores
from jaxdet.stitching import stitch
from jaxdet.structs import Detector, Instances, Scalars, Tensor, Variables


class Evaluation(NamedTuple):
    scores: dict[str, float]
    losses: dict[str, float]  # Each image's own loss, averaged; so no batch size changes it.
    detections: list[Instances]  # Without their masks.


def blank_images(config: ConfigDict) -> np.ndarray:
    """What `Detector.init` takes."""
    return np.zeros((1, *canvases.canvas_for(config.data.size, config.data), 3), np.uint8)


def abstract_variables(config: ConfigDict, detector: Detector) -> Variables:
    """The shapes and types of a detector's variables, without computing them."""
    return jax.eval_shape(detector.init, jax.random.key(0), blank_images(config))


def check_sizes(config: ConfigDict, detector: Detector, training: bool = False) -> None:
    """Stop now, and not at its first use, if the network cannot take a size that a field sets."""
    data = config.data
    sizes = {canvases.scaled(data, factor).size: "eval.scales" for factor in config.eval.scales}
    if training:  # An odd multiple of 32, and an even one.
        sizes |= dict.fromkeys(canvases.multiscale(data)[:2], "data.multiscale")
    for (height, width), field in sizes.items():
        other = copy.deepcopy(config)
        other.data.size = height, width
        try:
            if abstract_variables(other, detector) != abstract_variables(config, detector):
                raise UserError("its weights are for one size.")
        except UserError as error:
            ranges = "data.multiscale.factors and data.multiscale.sides"
            raise UserError(
                f"{field}: the network cannot take {width}x{height}: {error}\n"
                f"Empty {field if field == 'eval.scales' else ranges}."
            ) from error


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


def _compiled(detector: Detector, config: ConfigDict) -> Any:
    # Each device works through its own images, so NMS gathers nothing from the others.
    whole, share = PartitionSpec(), devices.by_image().spec
    return jax.jit(
        jax.shard_map(
            functools.partial(_infer, detector),
            mesh=devices.mesh(local=True),
            in_specs=(whole, whole, share, share, share),
            out_specs=share,
            check_vma=False,
        ),
        compiler_options=devices.compiler_options(config.train.deterministic),
    )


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
        self._inferences = {
            detection_limit(config.data.max_objects): _compiled(self.detector, config)
        }
        self._prepare = getattr(detectors.find(config.model.name), "prepare", None)
        self._prepared: tuple[list[Tensor], Variables] = [], {}

    def __repr__(self) -> str:
        return f"Model({self.config.model.name}, {len(self.class_names)} classes, step {self.step})"

    def _inference(self, objects: int = 0) -> Any:
        """For images that hold up to so many objects, which may be more than it was trained on."""
        limit = detection_limit(max(objects, self.config.data.max_objects))
        if limit not in self._inferences:
            config = copy.deepcopy(self.config)
            config.data.max_objects = objects
            self._inferences[limit] = _compiled(
                detectors.build(config, len(config.data.class_names)), config
            )
        return self._inferences[limit]

    def _running(self) -> Variables:
        """The variables as the detector runs fastest, made anew whenever one has been replaced."""
        if not self._prepare:
            return self.variables
        arrays, (known, _) = jax.tree.leaves(self.variables), self._prepared
        if not known or len(arrays) != len(known) or not all(map(operator.is_, arrays, known)):
            prepared = jax.device_put(
                self._prepare(self.config, self.variables), devices.replicated(local=True)
            )
            # NumPy's arrays can change in place, so they are never known.
            self._prepared = [x for x in arrays if isinstance(x, jax.Array)], prepared
        return self._prepared[1]

    def max_detections(self, objects: int = 0) -> int:
        """The most that NMS keeps in an image or a tile, where one holds up to `objects`."""
        count = devices.round_up(1)
        images, sizes = blank_images(self.config).repeat(count, 0), np.zeros((count, 2), np.int32)
        known = (
            self._running() if self.variables else abstract_variables(self.config, self.detector)
        )
        found, _ = self._inference(objects).eval_shape(known, self.step, images, sizes, None)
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
        settings, results = self.config.eval, {}
        infer = functools.partial(self._inference(objects), self._running(), self.step)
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
        size, variables = devices.round_up(self.config.eval.batch_size), self._running()
        pad_to, tiling = self.config.eval.pad_to, tiles.Tiling.of(self.config)
        batches = loader.eval_batches(dataset, data, size, pad_to, tiling, indices)
        with prefetched(batches, data) as stream:
            for batch, views in stream:
                results = infer(variables, self.step, batch.images, batch.sizes, batch.truth)
                found, losses = jax.device_get(results)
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
