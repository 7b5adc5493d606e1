"""Boxes and their captions, drawn on an image."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from jaxdet.structs import Instances

SHOWN = (480, 960)  # The least and the greatest side of an image on a screen.
_IGNORED = (160, 160, 160)


class _Caption(NamedTuple):
    text: str
    color: Sequence[int]
    box: list[int]  # Of its object, in the picture's pixels.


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
    colors: Sequence[Sequence[int]] | None = None,
) -> np.ndarray:
    """A copy of an RGB image with detections or ground truth on it.

    Ignore regions are grey. With `sides`, the image is first resized to bring its longer side into
    that range. `colors` are by label. A class with no name gets no caption.
    """
    color_of = colors.__getitem__ if colors else class_color
    longer = max(image.shape[:2])
    zoom = np.clip(longer, *sides) / longer if sides else 1
    canvas = cv2.resize(image, [max(1, round(zoom * side)) for side in image.shape[1::-1]])
    rows = np.flatnonzero(instances.valid)
    corners = np.round(zoom * instances.boxes).astype(int).tolist()
    # Lines and captions suit the picture, unless the objects are far smaller than it.
    typical = np.median(np.ptp(instances.boxes[rows].reshape(-1, 2, 2), axis=1)) if len(rows) else 0
    scale = min(max(canvas.shape[:2]), 24 * zoom * typical)
    thickness, ignored, captions = max(1, round(scale / 280)), instances.ignored(), []
    for row in rows[::-1]:  # The best detection goes on top.
        label, (x1, y1, x2, y2) = int(instances.labels[row]), corners[row]
        color = _IGNORED if ignored[row] else color_of(label)
        window = canvas[max(y1, 0) : y2, max(x1, 0) : x2]
        if instances.masks is not None and window.size:
            inside = cv2.resize(instances.masks[row], window.shape[1::-1]) > 127
            window[inside] = (window[inside] + np.array(color)) // 2
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), color, thickness)
        if not ignored[row] and class_names[label]:
            score = "" if instances.scores is None else f" {instances.scores[row]:.2f}"
            captions.append(_Caption(class_names[label] + score, color, corners[row]))
    _write_captions(canvas, captions[::-1], size=max(12, int(scale // 48)))
    return canvas


def _write_captions(canvas: np.ndarray, captions: Sequence[_Caption], size: int) -> None:
    """They come best first, and each goes above its box. `size` is the font's, in pixels."""
    height, width = canvas.shape[:2]
    if len(captions) > 20 and 4 * size**2 * len(captions) > height * width / 2:
        return  # They would hide the picture.
    font, strip = cv2.FontFace("sans"), size + size // 3
    places: list[tuple[int, int, int]] = []  # Left, top and right.
    for text, _, (x1, y1, _, y2) in captions:
        length = cv2.getTextSize((0, 0), text, (0, 0), font, size)[2] + 4
        x, y = max(0, min(x1, width - length)), max(0, y1 - strip)
        # One that a better caption would hide moves down, as far as its own box goes.
        for left, top, right in sorted(places, key=lambda place: place[1]):
            is_hidden = left < x + length and x < right and abs(top - y) < strip * 3 // 4
            if is_hidden and top + 2 * strip <= min(y2, height):
                y = top + strip
        places.append((x, y, x + length))
    for caption, (x, y, right) in zip(captions[::-1], places[::-1], strict=True):
        cv2.rectangle(canvas, (x, y), (right, y + strip), caption.color, cv2.FILLED)
        cv2.putText(canvas, caption.text, (x + 2, y + size), (0, 0, 0), font, size)


def close_up(
    image: np.ndarray, instances: Instances, box: np.ndarray
) -> tuple[np.ndarray, Instances]:
    """A square around a box, of twice its size, with the rows that show in it."""
    sides = np.array(image.shape[1::-1])
    size = np.minimum(round(max(2 * max(box[2:] - box[:2]), 48)), sides)
    x, y = corner = ((box[:2] + box[2:] - size) / 2).clip(0, sides - size).astype(int)
    boxes = instances.moved(*-corner).boxes
    shown = ((boxes[:, 2:] > size / 8) & (boxes[:, :2] < 7 * size / 8)).all(1)
    shown |= (instances.boxes == box).all(1)
    return image[y : y + size[1], x : x + size[0]], instances.replace(boxes=boxes).take(shown)


def sheet(images: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Images in rows, with white between them."""
    if len(images) > columns:  # Empty ones fill the last row.
        images = [*images, *[images[0][:0, :0]] * (-len(images) % columns)]
    height, width, _ = np.max([image.shape for image in images], 0)

    def frame(image: np.ndarray) -> np.ndarray:
        margins = (2, 2 + height - image.shape[0]), (2, 2 + width - image.shape[1]), (0, 0)
        return np.pad(image, margins, constant_values=255)

    framed = [*map(frame, images)]
    return np.vstack([np.hstack(framed[i : i + columns]) for i in range(0, len(framed), columns)])


def encode(image: np.ndarray, suffix: str) -> bytes:
    suffix = suffix.lower().replace("jfif", "jpg")
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
