"""Runs an ONNX export on a folder of images, with only onnxruntime and OpenCV installed.

    python experiments/run_onnx.py model.onnx path/to/images results.json

It writes COCO results, which `eval --detections` scores.
"""

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime


def placed(image: np.ndarray, about: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The image on the network's canvas, with its size and its corner there, height first."""
    canvas, original = np.array(about["canvas"]), np.array(image.shape[:2])
    scale = canvas / original if about["resize"] == "stretch" else (canvas / original).min()
    if about["resize"] == "shorter_side":
        scale = (np.sort(about["size"]) / np.sort(original)).min()
    size = (original * scale).round().astype(int).clip(1)
    corner = (canvas - size) // 2 * (about["resize"] == "letterbox")
    while about["resample"] == "opencv" and (large := np.array(image.shape[:2]) > 2 * size).any():
        image = cv2.resize(image, (image.shape[:2] // (1 + large))[::-1].tolist())
    (top, left), (bottom, right) = corner, canvas - size - corner
    image = cv2.resize(image, size[::-1].tolist())
    margins = top, bottom, left, right, cv2.BORDER_CONSTANT
    return cv2.copyMakeBorder(image, *margins, value=about["fill"]), size, corner


def main(model: str, folder: str, output: str) -> None:
    session = onnxruntime.InferenceSession(model)
    about = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    kinds, rows = {given.name: given.type for given in session.get_inputs()}, []
    dtype = np.uint8 if kinds["images"] == "tensor(uint8)" else np.float32
    for number, path in enumerate(sorted(Path(folder).iterdir()), 1):
        if (image := cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)) is None:
            continue
        pixels, size, corner = placed(image.astype(dtype), about)
        inputs = {"images": pixels[None], "sizes": (corner + size).astype(np.int32)[None]}
        outputs = session.run(["boxes", "scores", "labels", "valid"], {k: inputs[k] for k in kinds})
        boxes, scores, labels = (x[0][outputs[3][0]] for x in outputs[:3])
        corners = ((boxes.reshape(-1, 2, 2) - corner[::-1]) / size[::-1]).clip(0, 1)
        for (low, high), score, label in zip(
            corners * image.shape[1::-1], scores, labels, strict=True
        ):
            row = dict(image_id=number, file_name=path.name, category_id=about["class_ids"][label])
            rows.append(row | dict(bbox=[*low, *(high - low)], score=float(score)))
    Path(output).write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
