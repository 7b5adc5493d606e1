"""Folding batch norm into the kernels before it, for export and for speed."""

import jax
from ml_collections import ConfigDict

from jaxdet import devices
from jaxdet.detectors.yolo.network import Section, scope
from jaxdet.nets.forms import winograd
from jaxdet.nets.layers import Style
from jaxdet.structs import Variables

_MIN_WIDTH = 32  # On a thinner input, Winograd's sums cost more than its products save.


def folded(model: ConfigDict, variables: Variables) -> Variables:
    """On the host: those of the same layers without `batch_normalize`, with the same outputs."""
    style, variables = Style(**model.style), jax.device_get(variables)  # A new tree.
    params = variables["params"].get("layers", {})
    for index, layer in enumerate(model.layers):
        if layer["name"] in ("convolutional", "connected") and layer["batch_normalize"]:
            own, stats = params[scope(index)], variables["batch_stats"]["layers"].pop(scope(index))
            norm = own.pop("norm") | stats["norm"]
            factor = norm["scale"] * style.inverse_deviation(norm["var"])
            own.update(kernel=own["kernel"] * factor, bias=norm["bias"] - norm["mean"] * factor)
    return variables


def _suits_winograd(layer: Section) -> bool:
    if layer["name"] != "convolutional" or layer["binary"] or layer["xnor"]:
        return False
    padding = layer["pad"] or layer["padding"]
    return (layer["size"], layer["stride"], layer["groups"], padding) == (3, 1, 1, 1)


def prepare(config: ConfigDict, variables: Variables) -> Variables:
    """The form in which inference is fastest. A layer knows it by the variables it finds."""
    style = Style(**config.model.style)
    if not style.tuned or config.train.quantize.bits:
        return variables
    variables = folded(config.model, variables)
    if devices.is_host():
        for index in (i for i, layer in enumerate(config.model.layers) if _suits_winograd(layer)):
            own = variables["params"]["layers"][scope(index)]
            if own["kernel"].shape[2] >= _MIN_WIDTH:
                own["winograd"] = winograd.transformed(own.pop("kernel"), tile=2)
    return variables
