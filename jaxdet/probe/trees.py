"""Any pytree as a tree that unfolds, with its arrays drawn: by treescope."""

from typing import Any, NamedTuple

import treescope
from ml_collections import ConfigDict


class Tree(NamedTuple):
    value: Any

    def __repr__(self) -> str:
        return treescope.render_to_text(self.value)

    def _repr_html_(self) -> str:
        with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
            return treescope.render_to_html(self.value)


def tree(value: Any) -> Tree:
    """Variables, an optimiser's state, a batch, outputs or a config."""
    return Tree(value.to_dict() if isinstance(value, ConfigDict) else value)
