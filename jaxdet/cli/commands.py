"""The commands. Results go to standard output, and all else to standard error."""

import json
import logging
from argparse import Namespace
from pathlib import Path

from jaxdet import api
from jaxdet.cli.tables import print_scores
from jaxdet.config_files import load_config
from jaxdet.data.splits import HOLDOUT, Splits
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.prediction import RESULTS, predict_files
from jaxdet.training.journal import read_scores
from jaxdet.training.workdir import Workdir
from jaxdet.viz.drawing import DRAWN_SCORE

log = logging.getLogger(__name__)


def _load(flags: Namespace) -> Model:
    if flags.config:
        log.info("Fields come from the workdir and from overrides; --config only vouches for code.")
    return api.load(
        flags.workdir,
        checkpoint=flags.checkpoint,
        overrides=flags.overrides,
        config=flags.config,
        trust_code=flags.trust_code,
    )


def train(flags: Namespace) -> None:
    model = api.train(load_config(flags.config, flags.overrides), flags.workdir)
    for split in model.config.data.eval_splits:
        if scores := read_scores(Workdir(flags.workdir), model.step, split):
            print_scores(scores, model, f"Step {model.step} on '{split}'")


def evaluate(flags: Namespace) -> None:
    file, workdir = Path(flags.json).expanduser() if flags.json else None, Workdir(flags.workdir)
    if file and (
        file.is_dir() or file.resolve() in (workdir.config.resolve(), workdir.metrics.resolve())
    ):
        raise UserError(f"--json: {file} is a folder, or one of the run's own files. Name another.")
    model = _load(flags)
    splits, data = Splits(model.config), model.config.data
    split = flags.split or splits.eval_names[0]
    if split == HOLDOUT and (
        split not in data.eval_splits or splits.fingerprint() != data.fingerprint
    ):
        raise UserError(
            "This run held out no such images: the data, its splits or the seed are not those "
            "that it trained with.\nName one of the dataset's own splits with --split."
        )
    dataset = splits.for_scoring(split, model.class_names)
    scores = model.evaluate(dataset).scores
    print_scores(scores, model, f"Step {model.step} on '{split}', {len(dataset)} images")
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def predict(flags: Namespace) -> None:
    threshold = DRAWN_SCORE if flags.threshold is None else flags.threshold
    if not 0 <= threshold <= 1:
        raise UserError(f"--threshold is {threshold}. Give a score from 0 to 1.")
    output = Path(flags.output).expanduser()
    images, detections = predict_files(
        _load(flags), Path(flags.input).expanduser(), output, threshold
    )
    print(f"{detections} detections in {images} image(s): {output / RESULTS}")


COMMANDS = {"train": train, "eval": evaluate, "predict": predict}
