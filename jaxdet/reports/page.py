"""Filling in `page.html`. Every name is escaped, and every picture is inside the page."""

import base64
import numbers
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from jaxdet.analysis import LEGEND
from jaxdet.errors import printable
from jaxdet.viz.drawing import encode


def _source(picture: bytes | np.ndarray) -> str:
    """A chart is a PNG file already. A photograph is smaller as a JPEG."""
    if isinstance(picture, bytes):
        kind, data = "png", picture
    else:
        kind, data = "jpeg", encode(picture, ".jpg")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def in_words(cell: Any, column: str = "") -> str:
    """A table's cell. A threshold is given in full, so that it can be typed."""
    if isinstance(cell, numbers.Integral):
        return f"{cell:,}"
    if not isinstance(cell, numbers.Real):
        return str(cell)
    if pd.isna(cell):
        return "-"
    return f"{cell:.8g}" if "threshold" in column else f"{cell:z.3f}"


def render(page: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= dict(source=_source, words=in_words)
    return printable(environment.get_template("page.html").render(page, legend=LEGEND))
