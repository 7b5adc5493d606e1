"""What an export computes: detections from pixels, with the weights as constants."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.data import canvases
from jaxdet.inference import Model, restyled
from jaxdet.structs import Tensor
from jaxdet.version import __version__

Arrays = dict[str, Tensor]


class Function:
    """It takes `images` on the network's canvas and, where those have padding, their `sizes`."""

    def __init__(self, model: Model, **style: Any) -> None:
        self.model, config = restyled(model, **style), model.config
        # By way of the host, so that they belong to no mesh of devices.
        self.model.variables = jax.tree.map(jnp.asarray, jax.device_get(model.variables))
        self.canvas = canvases.extent(config.data)
        self._is_padded = config.data.resize not in ("stretch", "crop")

    def __call__(self, images: Tensor, sizes: Tensor = None) -> Arrays:
        model = self.model
        sizes = np.array([self.canvas] * len(images), np.int32) if sizes is None else sizes
        context = dict(train=False, step=model.step, key=jax.random.key(0), truth=None)
        outputs, _ = model.detector.apply(model.variables, images, sizes, **context)
        found = model.detector.decode(outputs, sizes)
        names = ("boxes", "scores", "labels", "valid", "masks")
        return {name: x for name in names if (x := getattr(found, name)) is not None}

    def one(self, *inputs: Tensor) -> Arrays:
        """Without the batch axis."""
        return {name: x[0] for name, x in self(*(x[None] for x in inputs)).items()}

    def inputs(self, images: Sequence[np.ndarray]) -> Arrays:
        """From images of any sizes."""
        data = self.model.config.data
        placements = [canvases.placement(image.shape[:2], data, self.canvas) for image in images]
        pixels = np.stack([p.place_image(x) for p, x in zip(placements, images, strict=True)])
        sizes = np.array([placement.size for placement in placements], np.int32)
        return {"images": pixels} | ({"sizes": sizes} if self._is_padded else {})

    def description(self) -> dict[str, Any]:
        """What a program needs, to feed it and to name what it finds."""
        model, data = self.model, self.model.config.data
        fill = canvases.placement((1, 1), data).padding()
        return dict(
            jaxdet=__version__,
            class_names=model.class_names,
            class_ids=model.class_ids,
            canvas=self.canvas,
            **{field: data[field] for field in ("size", "resize", "resample")},
            fill=fill,
            threshold=model.config.eval.threshold,
        )
