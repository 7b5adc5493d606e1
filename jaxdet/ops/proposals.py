"""Region proposals (Ren et al., 2015): the best decoded anchors that survive NMS."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdet.ops import ranking
from jaxdet.ops.boxes import clip
from jaxdet.ops.coders import Scales, decode_boxes
from jaxdet.ops.suppression import nms
from jaxdet.structs import Instances


def propose(
    codes: Float[Array, "n 4"],
    logits: Float[Array, "n"],
    anchors: Float[Array, "n 4"],
    window: Float[Array, "4"],
    per_map: Sequence[int],
    *,
    top_k: int = 1000,
    count: int = 1000,
    iou_threshold: float = 0.7,
    min_size: float = 1e-3,
    scales: Scales = (1.0, 1.0, 1.0, 1.0),
    clip_first: bool = True,
) -> Instances:
    """Up to `count` boxes, clipped to the window, best first. Their labels are 0.

    `per_map` counts each map's anchors. A map's best `top_k` enter NMS, among themselves. An
    anchor whose logit is -inf takes no part. Without `clip_first`, NMS sees the unclipped boxes.
    """
    top_k, ranked = min(top_k, max(per_map)), []
    for start, size in zip(np.cumsum(per_map) - per_map, per_map, strict=True):
        own = jnp.pad(logits[start:][:size], (0, max(top_k - size, 0)), constant_values=-jnp.inf)
        values, places = ranking.top_k(own, top_k)
        ranked.append((values, start + jnp.minimum(places, size - 1)))
    logits, index = map(jnp.stack, zip(*ranked, strict=True))
    chosen = jnp.asarray(codes)[index], jnp.asarray(anchors)[index]
    whole = decode_boxes(*chosen, scales)
    boxes = clip(whole, window)
    solid = (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)
    usable = (logits > -jnp.inf) & (solid | (not clip_first))

    suppress = functools.partial(nms, iou_threshold=iou_threshold, max_output=min(count, top_k))
    kept, real = jax.vmap(suppress)(boxes if clip_first else whole, logits, valid=usable)
    maps = np.arange(len(per_map))[:, None]
    real &= solid[maps, kept]
    boxes, logits = boxes[maps, kept].reshape(-1, 4), jnp.where(real, logits[maps, kept], -jnp.inf)
    logits, best = ranking.top_k(logits.ravel(), min(count, len(boxes)))
    valid = logits > -jnp.inf
    boxes = jnp.where(valid[:, None], boxes[best], 0)
    return Instances(boxes, jnp.zeros_like(best), valid, jax.nn.sigmoid(logits))
