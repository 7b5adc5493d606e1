"""From class logits to scores."""

from typing import Literal

import jax
from jaxtyping import Array, Float

from jaxdet.parts import Positive, Settings


class ScoreSettings(Settings):
    """A config's `model.scores`."""

    function: Literal["", "sigmoid", "softmax"] = ""  # Empty: that of the class loss.
    temperature: Positive = 1.0  # The logits are divided by it.
    # When boxes are cut to the image. The TF API does so after NMS.
    clip: Literal["before_nms", "after_nms"] = "before_nms"

    def of(self, logits: Float[Array, "... k"], loss: str, classes: int) -> Float[Array, "... c"]:
        """Without the background's column, where there is one."""
        function = jax.nn.softmax if (self.function or loss) == "softmax" else jax.nn.sigmoid
        return function(logits / self.temperature)[..., -classes:]
