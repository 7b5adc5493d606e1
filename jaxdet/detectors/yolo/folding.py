"""Folding batch norm into the kernels before it, for export and for speed."""

import jax
from ml_collections import ConfigDict

from jaxdet.detectors.yolo.network import scope
from jaxdet.nets import winograd
from jaxdet.nets.layers import Style
from jaxdet.structs import Variables

_MIN_WIDTH = 32  # On a thinner input, Winograd's sums cost more than its products save.


def folded(model: ConfigDict, variables: Variables) -> Variables:
    """On the host: those of the same layers without `batch_normalize`, with the same outputs."""
    style, variables = Style(**model.style), jax.device_get(variables)
    params, stats = (
        dict(variables.get(k, {}).get("layers", {})) for k in ("params", "batch_stats")
    )
    for name in (scope(i) for i, layer in enumerate(model.layers) if layer.get("batch_normalize")):
        norm = params[name]["norm"] | stats.pop(name)["norm"]
        factor = norm["scale"] * style.inverse_deviation(norm["var"])
        kernel, bias = params[name]["kernel"] * factor, norm["bias"] - norm["mean"] * factor
        params[name] = dict(kernel=kernel, bias=bias)
    return {"params": {"layers": params}, "batch_stats": {"layers": stats}}


def prepare(config: ConfigDict, variables: Variables) -> Variables:
    """The form in which inference is fastest. A layer knows it by the variables it finds."""
    style = Style(**config.model.style)
    if not style.tuned:
        return variables
    variables = folded(config.model, variables)
    for index, layer in enumerate(config.model.layers):
        is_plain = layer["name"] == "convolutional" and not (layer["binary"] or layer["xnor"])
        if is_plain and (jax.default_backend(), style.dtype) == ("cpu", "float32"):
            own = variables["params"]["layers"][scope(index)]
            window = (
                layer["size"],
                layer["stride"],
                layer["groups"],
                layer["pad"] or layer["padding"],
            )
            if window == (3, 1, 1, 1) and own["kernel"].shape[2] >= _MIN_WIDTH:
                own = {"bias": own["bias"], "winograd": winograd.transformed(own["kernel"])}
                variables["params"]["layers"][scope(index)] = own
    return variables
