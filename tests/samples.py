"""Small generated inputs that several test modules share."""

import contextlib
import functools
import io
import json
import struct

import cv2
import numpy as np

import jaxdet
from jaxdet.cli.main import main
from jaxdet.data.dataset import Dataset, Object, Record
from tests.golden.tfod.seeded import inputs

COLOURS = {"red": (230, 30, 30), "blue": (30, 30, 230)}

# Overrides that make any detector's default config quick to train.
TINY = {"data.size": 64, "train.steps": 4, "train.log_every": 2, "eval.drawn": 1}
# And those that shrink the default SSD itself.
TINY_SSD = TINY | {
    "model.backbone.widths": (8, 8, 8, 8),
    "model.backbone.depths": (0, 0, 0, 0),
    "model.features": ("c3",),
    "model.neck.channels": 8,
    "model.head.channels": 8,
}
TINY_RCNN = TINY | {
    "model.backbone.widths": (8, 8, 8, 8),
    "model.backbone.depths": (0, 0, 0, 0),
    "model.features": ("c3",),
    "model.rpn.channels": 16,
    "model.roi.samples": 16,
}


TINY_YOLO = TINY | {
    "model.layers": (
        dict(
            name="convolutional",
            filters=8,
            size=4,
            stride=4,
            batch_normalize=True,
            activation="leaky",
        ),
        dict(name="maxpool", stride=2),
        dict(
            name="convolutional",
            filters=32,
            size=3,
            stride=2,
            pad=True,
            batch_normalize=True,
            activation="leaky",
        ),
        dict(
            name="convolutional",
            filters=16,
            size=3,
            pad=True,
            batch_normalize=True,
            activation="leaky",
        ),
        dict(name="route", layers=1),
        dict(name="reorg", stride=2),
        dict(name="route", layers=(-1, 3)),
        dict(name="convolutional", filters=0, activation="linear"),
        dict(name="region", anchors=((1, 1), (2, 2)), softmax=True, thresh=0.6, object_scale=5),
    )
}


def _tiny(name, small, path="", **overrides):
    """Keywords spell `train.steps` as `train__steps`."""
    spelled = {key.replace("__", "."): value for key, value in overrides.items()}
    return jaxdet.load_config(name, small | {"data.path": str(path)} | spelled)


tiny_ssd = functools.partial(_tiny, "ssd", TINY_SSD)
tiny_yolo = functools.partial(_tiny, "yolo", TINY_YOLO)


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def run(*arguments):
    """The command's exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def random_boxes(rng, count, extent=100, largest=40):
    """On whole pixels, so that IoUs tie and every implementation rounds them alike."""
    corner = rng.integers(0, extent, (count, 2))
    return np.hstack([corner, corner + rng.integers(1, largest, (count, 2))]).astype(np.float32)


def plain_iou(a, b):
    low, high = np.maximum(a[:, None, :2], b[:, :2]), np.minimum(a[:, None, 2:], b[:, 2:])
    shared = (high - low).clip(0).prod(-1)
    return shared / (
        (a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared
    )


def voc_xml(objects, size=(60, 80)):
    """`objects` are `(name, box)` or `(name, box, more XML)`."""
    body = "".join(
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
        f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>\n"
        for name, box, *more in objects
    )
    stated = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>" if size else ""
    return f"<annotation>\n<filename>stale.jpg</filename>{stated}\n{body}</annotation>\n"


def in_memory(images, truths, class_names=("a",)):
    """A dataset of arrays, each with a list of `(label, box)`."""
    records = [
        Record(str(i), _Png(cv2.imencode(".png", image[..., ::-1])[1]), "", image.shape[:2])
        for i, image in enumerate(images)
    ]
    objects = [Object(i, box, label) for i, rows in enumerate(truths) for label, box in rows]
    return Dataset.of(records, objects, class_names)


class _Png(bytes):
    def read(self):
        return self


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = cv2.imencode(path.suffix, content[..., ::-1])[1].tobytes()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _two_blocks(rng):
    """An image with a red block on its left and a blue one on its right, and their boxes."""
    image, objects = rng.integers(90, 130, (60, 80, 3), np.uint8), []
    for left, (name, colour) in zip((0, 40), COLOURS.items(), strict=True):
        x, y, w, h = left + rng.integers(10), rng.integers(25), *rng.integers(22, 31, 2)
        image[y : y + h, x : x + w] = colour
        objects.append((name, (x, y, x + w, y + h)))
    return image, objects


def write_outlined(root):
    """The same images in COCO's form. A block's mask leaves out its upper right corner."""
    rng, ids = np.random.default_rng(0), {name: id for id, name in enumerate(COLOURS, 1)}
    for split, count in ("train", 8), ("val", 3):
        images, rows = [], []
        for id in range(1, count + 1):
            image, objects = _two_blocks(rng)
            write(root / split / f"{split}{id}.png", image)
            images.append(dict(id=id, file_name=f"{split}{id}.png", height=60, width=80))
            for name, box in objects:
                x1, y1, x2, y2 = map(int, box)
                outline = [x1, y1, x2 - 12, y1, x2, y1 + 12, x2, y2, x1, y2]
                row = dict(id=1 + len(rows), image_id=id, category_id=ids[name], iscrowd=0)
                bbox, area = [x1, y1, x2 - x1, y2 - y1], (x2 - x1) * (y2 - y1) - 72
                rows.append(row | dict(bbox=bbox, area=area, segmentation=[outline]))
        categories = [dict(id=id, name=name) for name, id in ids.items()]
        content = dict(info={}, images=images, annotations=rows, categories=categories)
        write(root / f"annotations/instances_{split}.json", json.dumps(content))
    return root


def write_voc(root, splits=(("train", 8), ("val", 3))):
    rng = np.random.default_rng(0)
    for split, count in splits:
        stems = [f"{split}{i}" for i in range(count)]
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(stems) + "\n")
        for stem in stems:
            image, objects = _two_blocks(rng)
            write(root / f"JPEGImages/{stem}.png", image)
            write(root / f"Annotations/{stem}.xml", voc_xml(objects))
    return root


CFG = """[net]
batch=8
subdivisions=2
width=64
height=64
channels=3
learning_rate=0.01
burn_in=4
max_batches=40
policy=steps
steps=30
scales=.1
[convolutional]
batch_normalize=1
filters=8
size=4
stride=4
activation=leaky
[maxpool]
size=4
stride=4
[convolutional]
filters=14
activation=linear
[yolo]
anchors=20,24,40,40
classes=2
num=2
"""
FLOATS = 8 * (4 + 48) + 14 * (1 + 8)  # In its weights.


def write_weights(path, version=(0, 2, 0), seen=0, count=FLOATS):
    header = struct.pack("<3iQ" if version[1] == 2 else "<3iI", *version, seen)
    return write(
        path, header + np.random.default_rng(0).uniform(0.1, 0.3, count).astype("<f4").tobytes()
    )


# The network is that of the checkpoint in golden/tfod/seeded/tf1_saved.
PIPELINE = f"""{inputs.SAVED["tf1_saved"]}
train_config {{
  batch_size: 4
  num_steps: 4
  optimizer {{ rms_prop_optimizer {{ learning_rate {{ constant_learning_rate {{}} }} }} }}
  data_augmentation_options {{ random_horizontal_flip {{}} }}
}}
train_input_reader {{
  tf_record_input_reader {{ input_path: "data/train.record" }}
  label_map_path: "data/map.pbtxt"
}}
eval_config {{ metrics_set: "coco_detection_metrics" }}
eval_input_reader {{ tf_record_input_reader {{ input_path: "data/val.record" }} }}
"""


def flawed_scenes(seed, images=30, classes=4):
    """Truths, and detections with every kind of error. The last class has no object."""
    rng, truths, detections = np.random.default_rng(seed), [], []
    for _ in range(images):
        boxes = random_boxes(rng, count := rng.integers(8), largest=50) + np.float32([0, 0, 9, 9])
        labels, crowd = rng.integers(0, classes - 1, count), rng.random(count) < 0.1
        truths.append(jaxdet.Instances.of(boxes, labels, ignore=crowd))
        rows = np.repeat(np.arange(count), rng.integers(0, 3, count))
        noise = rng.uniform(-4, 4, (len(rows), 4)) + rng.choice([0, 0, 12], (len(rows), 1))
        near = np.where(
            rng.random(len(rows)) < 0.2, rng.integers(0, classes, len(rows)), labels[rows]
        )
        stray = random_boxes(rng, rng.integers(3))
        labels = np.append(near, rng.integers(0, classes, len(stray)))
        scores = rng.random(len(labels), np.float32)
        detections.append(
            jaxdet.Instances.of(np.vstack([boxes[rows] + noise, stray]), labels, scores=scores)
        )
    return truths, detections
