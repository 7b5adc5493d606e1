"""Boxes and their captions, drawn on an image."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from jaxdet.structs import Instances

DRAWN_SCORE = 0.3  # Detections below this are left out of pictures, unless the user says otherwise.


def class_color(label: int) -> tuple[int, ...]:
    """Bright, and far in hue from the neighbouring labels'."""
    return tuple(
        round(255 * value) for value in colorsys.hsv_to_rgb((0.14 + 0.382 * label) % 1, 0.6, 1)
    )


def draw(
    image: np.ndarray,
    instances: Instances,
    class_names: Sequence[str],
    sides: tuple[int, int] | None = None,
) -> np.ndarray:
    """A copy of an RGB image with detections or ground truth on it.

    With `sides`, the image is first resized to bring its longer side into that range.
    """
    longer = max(image.shape[:2])
    zoom = np.clip(longer, *sides) / longer if sides else 1
    canvas = cv2.resize(image, [max(1, round(zoom * side)) for side in image.shape[1::-1]])
    height, width = canvas.shape[:2]
    font, size = cv2.FontFace("sans"), max(12, max(height, width) // 48)
    thickness = max(1, round(max(height, width) / 280))
    rows = np.flatnonzero(instances.valid)[::-1]  # The best detection goes on top.
    corners = np.round(zoom * instances.boxes).astype(int).tolist()
    for row in rows:
        x1, y1, x2, y2 = corners[row]
        cv2.rectangle(
            canvas, (x1, y1), (x2 - 1, y2 - 1), class_color(int(instances.labels[row])), thickness
        )
    for row in rows:
        label = int(instances.labels[row])
        caption = class_names[label] + (
            "" if instances.scores is None else f" {instances.scores[row]:.2f}"
        )
        text_width = cv2.getTextSize((0, 0), caption, (0, 0), font, size)[2] + 4
        strip = size + size // 3
        x, y = max(0, min(corners[row][0], width - text_width)), max(0, corners[row][1] - strip)
        cv2.rectangle(canvas, (x, y), (x + text_width, y + strip), class_color(label), cv2.FILLED)
        cv2.putText(canvas, caption, (x + 2, y + size), (0, 0, 0), font, size)
    return canvas
