"""A network's layers: their shapes, parameters and arithmetic, and what they put out."""

import collections
import contextlib
import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from flax.traverse_util import flatten_dict
from jax.extend import core

from jaxdet.data import canvases
from jaxdet.data.dataset import Example
from jaxdet.errors import UserError, suggest
from jaxdet.inference import Model, checked_image, restyled
from jaxdet.structs import Tensor
from jaxdet.tracing import blank_images

_MARK = re.compile(r"<(.*?)>")


@contextlib.contextmanager
def _recording() -> Iterator[dict[str, Tensor]]:
    """The arrays that modules return, by path. A second array, or a second call's, ends in `:1`."""
    outputs, counts = {}, collections.Counter[str]()

    def record(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if context.method_name != "__call__" or not (path := "/".join(context.module.path)):
            return call(*args, **kwargs)
        with jax.named_scope(f"<{path}>"):
            result = call(*args, **kwargs)
        for array in jax.tree.leaves(result):
            outputs[f"{path}:{counts[path]}" if counts[path] else path] = array
            counts[path] += 1
        return result

    with nn.intercept_methods(record):
        yield outputs


def _recorded(model: Model, variables: Any, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
    context = dict(train=False, step=model.step, key=jax.random.key(0), truth=None)
    with _recording() as outputs:
        model.detector.apply(variables, images, sizes, **context)
    return collections.OrderedDict(outputs)  # Which `jit` leaves in the order that they ran.


def _flops(jaxpr: Any, owner: str = "") -> Iterator[tuple[str, int]]:
    """Two for each multiply-add of a convolution or a matrix product, with its module's path."""
    for equation in jaxpr.eqns:
        path = [owner, *_MARK.findall(str(equation.source_info.name_stack))][-1]
        name, axes = equation.primitive.name, equation.params.get("dimension_numbers")
        if name in ("conv_general_dilated", "dot_general"):
            second, result = equation.invars[1].aval.shape, equation.outvars[0].aval.size
            summed = axes[0][1] if name == "dot_general" else axes.rhs_spec[1:]
            yield path, 2 * result * math.prod(second[axis] for axis in summed)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _flops(inner, path)


def summary(model: Model, depth: int = 2) -> pd.DataFrame:
    """Modules to that depth, for one image at `data.size`. A row includes those under it."""
    plain, images = restyled(model, tuned=False, remat=False), blank_images(model.config)
    inputs = model.variables, images, np.array([images.shape[1:3]], np.int32)
    traced, outputs = jax.make_jaxpr(lambda *x: _recorded(plain, *x), return_shape=True)(*inputs)
    shapes = collections.defaultdict(list)
    for name, array in outputs.items():
        shapes[name.partition(":")[0]].append("x".join(map(str, array.shape)))
    sizes = [(path, x.size) for path, x in flatten_dict(model.variables["params"], sep="/").items()]
    flops = list(_flops(traced.jaxpr))

    def row(prefix: str) -> tuple[str, int, int]:
        def total(counts: list[tuple[str, int]]) -> int:
            return sum(count for path, count in counts if f"{path}/".startswith(prefix))

        return ", ".join(shapes.get(prefix.removesuffix("/"), ())), total(sizes), total(flops)

    # A module ends after those inside it, and is listed before them.
    paths = {"/".join(p.split("/")[:end]): None for p in shapes for end in range(1, depth + 1)}
    rows = {path: row(f"{path}/") for path in paths} | {"(all)": row("")}
    frame = pd.DataFrame.from_dict(rows, "index", columns=["output", "parameters", "FLOPs"])
    return frame.rename_axis("layer")


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    """A module's own name takes all its arrays."""
    matched = [
        n for n in names if n.partition(":")[0] == pattern or fnmatch.fnmatchcase(n, pattern)
    ]
    if not matched:
        raise UserError(f"No module matches '{pattern}'. {suggest(pattern, names)}")
    return matched


def activations(model: Model, image: np.ndarray | Example, *patterns: str) -> dict[str, np.ndarray]:
    """What modules put out for an image, by their paths: all, or those that match a pattern.

    A pattern is a shell-style one, such as `backbone/*/norm`. Each array keeps its batch axis.
    """
    image = checked_image(image.image if isinstance(image, Example) else image)
    placement = canvases.placement(image.shape[:2], model.config.data)
    plain = restyled(model, remat=False)

    def chosen(*inputs: Tensor) -> dict[str, Tensor]:
        outputs = _recorded(plain, *inputs)
        names = [name for pattern in patterns or ["*"] for name in _matching(pattern, outputs)]
        return collections.OrderedDict((name, outputs[name]) for name in names)

    inputs = placement.place_image(image)[None], np.array([placement.size], np.int32)
    return dict(jax.device_get(jax.jit(chosen)(model.variables, *inputs)))
