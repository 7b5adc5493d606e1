"""Boxes and their captions, drawn on an image."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from jaxdet.structs import Instances

SHOWN = (480, 960)  # The least and the greatest side of an image on a screen.
_IGNORED = (160, 160, 160)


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
    height, width = canvas.shape[:2]
    rows = np.flatnonzero(instances.valid)[::-1]  # The best detection goes on top.
    corners = np.round(zoom * instances.boxes).astype(int).tolist()
    # Lines and captions suit the picture, unless the objects are far smaller than it.
    typical = np.median(np.ptp(instances.boxes[rows].reshape(-1, 2, 2), axis=1)) if len(rows) else 0
    scale = min(max(height, width), 24 * zoom * typical)
    font, size, thickness = (
        cv2.FontFace("sans"),
        max(12, int(scale // 48)),
        max(1, round(scale / 280)),
    )
    ignored = instances.ignored()
    for row in rows:
        x1, y1, x2, y2 = corners[row]
        color = _IGNORED if ignored[row] else color_of(int(instances.labels[row]))
        window = canvas[max(y1, 0) : y2, max(x1, 0) : x2]
        if instances.masks is not None and window.size:
            inside = cv2.resize(instances.masks[row], window.shape[1::-1]) > 127
            window[inside] = (window[inside] + np.array(color)) // 2
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), color, thickness)
    rows = np.array([r for r in rows if not ignored[r] and class_names[instances.labels[r]]], int)
    if len(rows) > 20 and 4 * size**2 * len(rows) > height * width / 2:
        return canvas  # Captions would hide the picture.
    captions, strip = list[tuple[int, int, int, str, int]](), size + size // 3
    for row in rows[::-1]:
        label = int(instances.labels[row])
        caption = class_names[label] + (
            "" if instances.scores is None else f" {instances.scores[row]:.2f}"
        )
        length = cv2.getTextSize((0, 0), caption, (0, 0), font, size)[2] + 4
        x, y = max(0, min(corners[row][0], width - length)), max(0, corners[row][1] - strip)
        # One that a better caption would hide moves down, as far as its own box goes.
        for left, top, right, *_ in sorted(captions, key=lambda other: other[1]):
            is_hidden = left < x + length and x < right and abs(top - y) < strip * 3 // 4
            if is_hidden and top + 2 * strip <= min(corners[row][3], height):
                y = top + strip
        captions.append((x, y, x + length, caption, label))
    for x, y, right, caption, label in reversed(captions):
        cv2.rectangle(canvas, (x, y), (right, y + strip), color_of(label), cv2.FILLED)
        cv2.putText(canvas, caption, (x + 2, y + size), (0, 0, 0), font, size)
    return canvas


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
    if len(images) > columns:
        images = [*images, *[images[0][:0, :0]] * (-len(images) % columns)]
    room = np.max([image.shape for image in images], 0) + (2, 2, 0)  # noqa: RUF005
    margins = (np.column_stack([(2, 2, 0), room - image.shape]) for image in images)
    framed = [np.pad(*pair, constant_values=255) for pair in zip(images, margins, strict=True)]
    return np.vstack([np.hstack(framed[i : i + columns]) for i in range(0, len(framed), columns)])


def encode(image: np.ndarray, suffix: str) -> bytes:
    suffix = suffix.lower().replace("jfif", "jpg")
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
