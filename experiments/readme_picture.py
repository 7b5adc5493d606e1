"""The README's picture: `python -m experiments.readme_picture runs/ssd docs/detections.jpg`."""

import sys

import cv2
import numpy as np

import jaxdet
from jaxdet.viz.drawing import draw


def main(workdir: str, output: str) -> None:
    """The first six validation images of one size, so that they tile."""
    model, examples = jaxdet.load(workdir), jaxdet.open_dataset(split="val")
    images = [example.image for example in examples if example.image.shape[:2] == (192, 256)][:6]
    tiles = [
        np.pad(
            draw(image, found, model.class_names, sides=(448, 448)),
            [(2, 2), (2, 2), (0, 0)],
            constant_values=255,
        )
        for image, found in zip(
            images, model.predict(images, model.config.eval.threshold), strict=True
        )
    ]
    cv2.imwrite(
        output,
        np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])])[..., ::-1],
        [cv2.IMWRITE_JPEG_QUALITY, 88],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
