"""Stores a tiny run in the current workdir format: `python -m tests.golden.workdirs.record`."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jaxdet
from jaxdet.training.workdir import FORMAT_VERSION
from tests.samples import tiny_ssd, write_voc


def main():
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    folder.mkdir()  # Fails if this format is already stored.
    with tempfile.TemporaryDirectory() as scratch:
        data, run = write_voc(Path(scratch, "blocks")), Path(scratch, "run")
        fields = dict(
            train__steps=200, train__log_every=100, train__ema=0.9, optimizer__learning_rate=0.02
        )
        model = jaxdet.train(tiny_ssd(data, data__eval_splits="train", **fields), run)
        image = jaxdet.open_dataset(data)[0].image
        shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns("tensorboard", ".lock"))
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax names the scratch folder in it.
    config = json.loads((folder / "run/config.json").read_text())
    config["data"]["path"] = "blocks"  # A dataset that is not at hand.
    (folder / "run/config.json").write_text(json.dumps(config, indent=2) + "\n")
    [found] = model.predict([image], threshold=0.3)
    np.savez_compressed(
        folder / "expected.npz",
        image=image,
        boxes=found.boxes,
        labels=found.labels,
        scores=found.scores,
    )


if __name__ == "__main__":
    main()
