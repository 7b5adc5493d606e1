"""A detector's compiled inference, from a batch of canvases to padded detections."""

import copy
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from jaxdet import detectors, devices
from jaxdet.conventions import detection_limit
from jaxdet.structs import Detector, Instances, Scalars, Tensor, Variables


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


class Engine:
    """It keeps what it has compiled, and the last variables that it prepared."""

    def __init__(self, config: ConfigDict, detector: Detector) -> None:
        self._config = config
        self._functions = {detection_limit(config.data.max_objects): _compiled(detector, config)}
        self._prepare = getattr(detectors.find(config.model.name), "prepare", None)
        self._prepared: tuple[list[Tensor], Variables] = [], {}

    def function(self, objects: int = 0) -> Any:
        """`(variables, step, images, sizes, truth) -> (detections, losses)`.

        It is for images that hold up to so many objects, which may be more than it was trained on.
        """
        limit = detection_limit(max(objects, self._config.data.max_objects))
        if limit not in self._functions:
            config = copy.deepcopy(self._config)
            config.data.max_objects = objects
            detector = detectors.build(config, len(config.data.class_names))
            self._functions[limit] = _compiled(detector, config)
        return self._functions[limit]

    def prepared(self, variables: Variables) -> Variables:
        """As the detector runs fastest. They are made anew whenever one has been replaced."""
        if not self._prepare:
            return variables
        arrays, (known, _) = jax.tree.leaves(variables), self._prepared
        if not known or len(arrays) != len(known) or not all(map(operator.is_, arrays, known)):
            prepared = self._prepare(self._config, variables)
            # NumPy's arrays can change in place, so they are never known.
            known = [x for x in arrays if isinstance(x, jax.Array)]
            self._prepared = known, jax.device_put(prepared, devices.replicated(local=True))
        return self._prepared[1]
