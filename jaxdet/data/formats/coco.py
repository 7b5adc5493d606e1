"""COCO JSON: a file per split, in `annotations/` or beside its images as Roboflow has it."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdet.data import cache
from jaxdet.data.dataset import OBJECT, Dataset, Id, Oddities, Record
from jaxdet.data.files import Folder, check_size
from jaxdet.data.formats import coco_json
from jaxdet.data.formats.coco_index import Contents, parse
from jaxdet.data.formats.coco_masks import Masks
from jaxdet.data.formats.file_splits import by_file
from jaxdet.data.layout import training_first
from jaxdet.data.locating import locate
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source, distinct
from jaxdet.errors import UserError


def find(folder: Folder) -> list[Path]:
    """The official `annotations/` also holds captions and keypoints, which are passed over."""
    paths = folder.ending(".json")
    official = {path.parent for path in paths if path.name.startswith("instances_")}
    others = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
    paths = [p for p in paths if not (p.parent in official and p.name.startswith(others))]
    return [path for path in paths if coco_json.resembles(path)]


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    files = {}
    for path in training_first(paths, folder.root):
        check_size(path, options, growth=3)
        files[path] = cache.remembered(path, Contents, functools.partial(parse, path, options))
    oddities, used = Oddities(), {name for file in files.values() for name in file.used_names()}
    classes = {path: _classes(file, used, oddities) for path, file in files.items()}
    class_names = tuple(dict.fromkeys(n for kept in classes.values() for n in kept.values()))
    readers = {
        path: functools.partial(_dataset, path, file, classes[path], folder, options)
        for path, file in files.items()
    }
    return by_file(readers, class_names, folder.root, oddities)


def _classes(file: Contents, used: set[str], oddities: Oddities) -> dict[int, str]:
    """Names by their place in `categories`, without the parent that Roboflow adds to them."""
    parents = {c.supercategory for c in file.categories if c.supercategory != c.name}
    own_parents = {c.name for c in file.categories if c.supercategory == c.name}
    here, kept = set(file.used), {}
    for place, category in enumerate(file.categories):
        phantom = category.name in parents and category.name not in used
        # The parent has the name of the project, which is often that of a class as well.
        twin = category.supercategory == "none" and category.name in own_parents
        if place in here or not (phantom or twin):
            kept[place] = category.name
    return dict(zip(kept, distinct(kept.values(), oddities), strict=True))


def _dataset(
    path: Path, file: Contents, classes: dict[int, str], folder: Folder, options: ReadOptions
) -> Dataset:
    objects = np.frombuffer(file.objects, OBJECT).copy()
    if len(objects) and objects["crowd"].all():
        raise UserError(
            f"{path}: every object is marked as a crowd, which leaves nothing to learn or score.\n"
            "Set `iscrowd` to 0 for single objects, even where the mask is RLE."
        )
    table = np.zeros(len(file.categories), np.int32)
    table[list(classes)] = range(len(classes))
    objects["label"] = table[objects["label"]]

    files = locate(file.names, path, folder, options)
    names = [
        folder.name_of(image) if image else name
        for image, name in zip(files, file.names, strict=True)
    ]
    masks = Masks(path, file.spans, options)
    same = itertools.repeat
    records = list(map(Record, names, files, same(str(path)), file.sizes, file.ids, same(masks)))
    ids: dict[str, Id] = {name: file.categories[place].id for place, name in classes.items()}
    oddities = Oddities({kind: [names[i] for i in images] for kind, images in file.odd.items()})
    dataset = Dataset(records, objects, tuple(classes.values()), ids, oddities)
    _refuse_corners(path, dataset)
    return dataset


def _refuse_corners(path: Path, dataset: Dataset) -> None:
    """Corners written where a size belongs make valid boxes, but many leave the image."""
    if len(dataset.objects) < 10:
        return
    x1, y1, x2, y2 = dataset.objects["box"].T
    if ((x2 - x1 >= x1) & (y2 - y1 >= y1)).mean() < 0.9:
        return
    height, width = dataset.sizes[dataset.objects["image"]].T
    past = ((x2 > width + 1) | (y2 > height + 1)).sum()
    as_corners = ((x2 - x1 > width + 1) | (y2 - y1 > height + 1)).sum()
    if past > max(3, len(x1) / 4, 3 * as_corners):
        raise UserError(
            f"{path}: {past} of {len(x1)} boxes leave their image, and few would if `bbox` held "
            "corners.\nIs it x1, y1, x2, y2? Give x, y, width and height."
        )
