"""YOLO9000's tree of classes (Redmon and Farhadi, 2017): a softmax over each group of siblings."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.errors import UserError

PerNode = Float[Array, "n k"]


class Tree:
    """From each node's parent, or -1. A group is a run of nodes with the same parent."""

    def __init__(self, parents: tuple[int, ...]) -> None:
        self.parents, count = np.array(parents), len(parents)
        if (late := np.flatnonzero((self.parents >= np.arange(count)) | (self.parents < -1))).size:
            raise UserError(f"in its tree, node {late[0]} does not come after its parent.")
        self.group = np.cumsum(np.diff(self.parents, prepend=-1) != 0)
        self.children = np.full(count + 1, -1)  # The group under each node. The last is the roots'.
        self.children[self.parents] = self.group
        self.children[-1] = 0
        steps = [np.arange(count)]
        while (above := np.where(steps[-1] < 0, -1, self.parents[steps[-1]])).max() >= 0:
            steps.append(above)
        self.lineage = np.stack(steps, 1)  # A node and its ancestors, then -1.

    def _by_group(self, reduce: Callable, x: PerNode) -> Array:
        return reduce(x.T, self.group, self.group[-1] + 1, indices_are_sorted=True).T

    def softmax(self, logits: PerNode) -> PerNode:
        """Each node's probability, given its parent."""
        if not self.group.any():
            return jax.nn.softmax(logits)

        grown = jnp.exp(logits - self._by_group(jax.ops.segment_max, logits)[:, self.group])
        return grown / self._by_group(jax.ops.segment_sum, grown)[:, self.group]

    def absolute(self, conditional: PerNode) -> PerNode:
        """The product from each node up to its root. Each turn doubles the steps that it spans."""
        above = self.parents
        while above.max() >= 0:
            conditional *= jnp.where(above >= 0, conditional[:, above], 1)
            above = np.where(above >= 0, above[above], -1)
        return conditional

    def deltas(
        self, conditional: PerNode, slots: Int[Array, "g"], nodes: Array, valid: Bool[Array, "g"]
    ) -> PerNode:
        """Within the group of each object's node, and of each ancestor. The last object wins."""
        count, lineage = len(self.parents), jnp.asarray(self.lineage)[nodes]
        claims = 1 + jnp.arange(len(nodes))[:, None] * count + lineage  # The row, then the node.
        claims = jnp.where(valid[:, None] & (lineage >= 0), claims, 0)
        places = slots[:, None], jnp.asarray(self.group)[lineage]
        won = jnp.zeros((len(conditional), self.group[-1] + 1), jnp.int32).at[places].max(claims)
        won = won[:, self.group]
        return jnp.where(won > 0, ((won - 1) % count == np.arange(count)) - conditional, 0)

    def descend(self, absolute: PerNode, threshold: float) -> Int[Array, "n"]:
        """The deepest node on the likeliest path that is still sure enough.

        As in Darknet, whose thresholds rest on it, the walk multiplies absolute probabilities.
        """
        rows, count = np.arange(len(absolute)), len(self.parents)
        tops = self._by_group(jax.ops.segment_max, absolute)
        peaks = jnp.where(absolute == tops[:, self.group], np.arange(count), count)
        bests = self._by_group(jax.ops.segment_min, peaks)

        def step(level: Array, walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            answer, group, sureness = walk
            best, sureness = bests[rows, group], sureness * tops[rows, group]
            goes_on = (group >= 0) & (sureness > threshold)
            answer = jnp.where(goes_on | (level == 0), best, answer)
            return answer, jnp.where(goes_on, jnp.asarray(self.children)[best], -1), sureness

        roots = jnp.zeros(len(absolute), jnp.int32)
        start = roots, roots, jnp.ones(len(absolute))
        return lax.fori_loop(0, self.lineage.shape[1], step, start)[0]
