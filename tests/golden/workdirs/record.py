"""Stores tiny runs in the current workdir format: `python -m tests.golden.workdirs.record`."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jaxdet
from jaxdet.training.workdir import FORMAT_VERSION
from tests.samples import TINY_RCNN, TINY_SSD, TINY_YOLO, write_outlined, write_voc

NARROW = {"model.neck.channels": 8, "model.head.width": 16, "model.mask_head.channels": 8}
QUANTIZED = {
    "train.quantize.bits": 8,
    "train.l2": "*kernel=1e-4",
    "optimizer.name": "tf_rmsprop",
    "optimizer.square_decay": 0.9,
    "optimizer.epsilon": 1e-2,
    "optimizer.weight_decay": 0,
}
# By the ending of their folder's name: the config, its overrides, and what writes its data.
RUNS = {
    "": ("ssd", TINY_SSD, write_voc),
    "_mask_rcnn": ("mask_rcnn", TINY_RCNN | NARROW, write_outlined),
    "_yolo": ("yolo", TINY_YOLO, write_voc),
    "_quantized": ("ssd", TINY_SSD | QUANTIZED, write_voc),
}


def record(folder, name, overrides, write_data):
    with tempfile.TemporaryDirectory() as scratch:
        data, run = write_data(Path(scratch, "blocks")), Path(scratch, "run")
        fields = {"data.path": data, "data.eval_splits": "train", "optimizer.learning_rate": 0.02}
        fields |= {"train.steps": 200, "train.log_every": 100, "train.ema": 0.9}
        model = jaxdet.train(jaxdet.load_config(name, overrides | fields), run)
        image = jaxdet.open_dataset(data)[0].image
        shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns("tensorboard", ".lock"))
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax names the scratch folder in it.
    config = json.loads((folder / "run/config.json").read_text())
    config["data"]["path"] = "blocks"  # A dataset that is not at hand.
    (folder / "run/config.json").write_text(json.dumps(config, indent=2) + "\n")
    [found] = model.predict([image], threshold=0.3)
    masks = {} if found.masks is None else dict(masks=found.masks)
    rows = dict(boxes=found.boxes, labels=found.labels, scores=found.scores, **masks)
    np.savez_compressed(folder / "expected.npz", image=image, **rows)


if __name__ == "__main__":
    for ending, recipe in RUNS.items():
        if not (folder := Path(__file__).with_name(f"v{FORMAT_VERSION}{ending}")).exists():
            record(folder, *recipe)
