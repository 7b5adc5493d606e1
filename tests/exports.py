"""Small datasets in each format, written here by hand and not by jaxdet's own writers."""

import io
import json
import struct
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from PIL import Image
from tensorboardX.record_writer import masked_crc32c

from jaxdet import UserError, open_dataset
from jaxdet.data.formats.features import example_class
from tests.samples import voc_xml, write

PICTURE = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
OBJECTS = [("dog", (5, 10, 30, 50)), ("cat", (40, 2, 70, 20))]


def encoded(image, kind="PNG", **settings):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, kind, **settings
    )
    return file.getvalue()


class Item(NamedTuple):
    name: str = "a.png"
    objects: list = OBJECTS
    image: bytes | None = encoded(PICTURE)  # None: the file is absent.
    size: tuple = (60, 80)  # As annotated.
    written: str | None = None  # The path in the annotation, if it is not the name.


def items(count, prefix="a"):
    """Each with a picture of its own."""
    rng = np.random.default_rng(list(prefix.encode()))
    return [Item(f"{prefix}{i}.png", image=encoded(rng.permutation(PICTURE))) for i in range(count)]


def _classes(split):
    """Each split numbers its classes in the order that it meets them."""
    return list(dict.fromkeys(name for item in split for name, _ in item.objects)) or ["dog"]


def _images(folder, split):
    for item in split:
        if item.image is not None:
            write(folder / item.name, item.image)


def voc(root, name, split):
    _images(root / name, split)
    for item in split:
        write(root / name / f"{item.name.rpartition('.')[0]}.xml", voc_xml(item.objects, item.size))
    write(root / f"ImageSets/Main/{name}.txt", "".join(f"{i.written or i.name}\n" for i in split))


def coco_fields(split):
    classes = _classes(split)
    rows = [(number, *row) for number, item in enumerate(split, 1) for row in item.objects]
    return dict(
        info={},
        images=[
            dict(id=number, file_name=i.written or i.name, height=i.size[0], width=i.size[1])
            for number, i in enumerate(split, 1)
        ],
        annotations=[
            dict(
                id=number,
                image_id=image,
                category_id=1 + classes.index(name),
                bbox=[x1, y1, x2 - x1, y2 - y1],
                area=(x2 - x1) * (y2 - y1),
                iscrowd=0,
            )
            for number, (image, name, (x1, y1, x2, y2)) in enumerate(rows, 1)
        ],
        categories=[dict(id=number, name=name) for number, name in enumerate(classes, 1)],
    )


def coco(root, name, split):
    _images(root / name, split)
    text = json.dumps(coco_fields(split), indent=1, ensure_ascii=False)
    write(root / f"annotations/instances_{name}.json", text + "\n")


def yolo(root, name, split):
    _images(root / name, split)
    classes = _classes(split)
    for item in split:
        (height, width), rows = item.size, []
        for label, (x1, y1, x2, y2) in item.objects:
            box = (
                (x1 + x2) / 2 / width,
                (y1 + y2) / 2 / height,
                (x2 - x1) / width,
                (y2 - y1) / height,
            )
            rows.append(f"{classes.index(label)} {' '.join(map(str, box))}\n")
        write(root / name / f"{item.name.rpartition('.')[0]}.txt", "".join(rows))
    write(root / name / "classes.txt", "\n".join(classes) + "\n")
    write(root / f"{name}.txt", "".join(f"{i.written or f'{name}/{i.name}'}\n" for i in split))


def csv(root, name, split):
    _images(root / name, split)
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for item in split:
        for label, box in item.objects or [("", [""] * 4)]:
            rows.append(
                ",".join(map(str, [item.written or item.name, *item.size[::-1], label, *box]))
            )
    write(root / f"{name}_labels.csv", "\n".join(rows) + "\n")


def features(item, classes=("dog", "cat")):
    corners = np.reshape([box for _, box in item.objects], (-1, 4)) / np.tile(item.size[::-1], 2)
    return {
        "image/encoded": [item.image or b"not an image"],
        "image/filename": [item.written or item.name],
        "image/height": [item.size[0]],
        "image/width": [item.size[1]],
        "image/object/class/text": [name for name, _ in item.objects],
        "image/object/class/label": [1 + classes.index(name) for name, _ in item.objects],
    } | {
        f"image/object/bbox/{key}": values.tolist()
        for key, values in zip(("xmin", "ymin", "xmax", "ymax"), corners.T, strict=True)
    }


def serialized(lists):
    example = example_class()()
    for key, values in lists.items():
        kind = {int: "int64_list", float: "float_list"}.get(
            type(next(iter(values), 0)), "bytes_list"
        )
        values = [value.encode() if isinstance(value, str) else value for value in values]
        getattr(example.features.feature[key], kind).value.extend(values)
    return example.SerializeToString(deterministic=True)


def records(examples):
    """Each is a dictionary of lists, or serialised already."""
    payloads = [e if isinstance(e, bytes) else serialized(e) for e in examples]
    parts = [part for data in payloads for part in (struct.pack("<Q", len(data)), data)]
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def label_map(classes):
    return "".join(f"item {{\n id: {i}\n name: '{name}'\n}}\n" for i, name in enumerate(classes, 1))


def tfrecord(root, name, split):
    classes = _classes(split)
    write(root / name / "data.record", records(features(item, classes) for item in split))
    write(root / name / "label_map.pbtxt", label_map(classes))


WRITERS = dict(voc=voc, coco=coco, yolo=yolo, csv=csv, tfrecord=tfrecord)


def export(form, root, train=None, **others):
    for name, split in dict(train=train or [Item()], **others).items():
        WRITERS[form](root, name, split)
    return root


def described(dataset):
    """Each image's objects, as `(class, box)`, to a thousandth of a pixel."""
    return [
        [
            (dataset.class_names[label], tuple(round(value, 3) for value in box))
            for label, box in zip(truth.labels, truth.boxes.tolist(), strict=True)
        ]
        for truth in map(dataset.truth, range(len(dataset)))
    ]


def damaged(clean):
    """A strategy: the bytes, with up to three stretches replaced, or cut short."""
    clean = clean.encode() if isinstance(clean, str) else clean
    tokens = [
        b"-",
        b"9e999",
        b"1e30",
        b"nan",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"\n",
        b",",
        b"\0",
        b"0",
    ]
    junk = st.binary(max_size=4) | st.sampled_from(tokens)
    edits = st.tuples(st.integers(0, len(clean)), st.integers(0, 6) | st.just(len(clean)), junk)

    def apply(chosen, data=clean):
        for start, length, replacement in chosen:
            data = data[:start] + replacement + data[start + length :]
        return data

    return st.lists(edits, min_size=1, max_size=3).map(apply)


def assert_sound_or_refused(path):
    try:
        examples = list(open_dataset(path))
    except UserError as error:
        assert len(str(error).splitlines()) < 15  # noqa: PT017
        return
    for _, image, truth in examples:
        assert (truth.boxes >= 0).all()
        assert (truth.boxes[:, 2:] <= image.shape[1::-1]).all()
        assert (truth.boxes[:, 2:] > truth.boxes[:, :2]).all()
