"""Looking inside a model or a run, one call for each question.

Tables are pandas data frames. Trees and pictures show themselves in a notebook.
"""

from jaxdet.probe.layers import activations, summary
from jaxdet.probe.pictures import detections, feature_maps, filters, matches, show
from jaxdet.probe.runs import batch, difference, gradient_norms, metrics, outputs, state
from jaxdet.probe.trees import tree

__all__ = [
    "activations",
    "batch",
    "detections",
    "difference",
    "feature_maps",
    "filters",
    "gradient_norms",
    "matches",
    "metrics",
    "outputs",
    "show",
    "state",
    "summary",
    "tree",
]
