"""The commands. Results go to standard output, and all else to standard error."""

import contextlib
import json
import logging
import os
from argparse import Namespace
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet import api
from jaxdet.cli.tables import print_scores
from jaxdet.config import complete
from jaxdet.config_files import load_config, override
from jaxdet.data import converting
from jaxdet.data.dataset import Dataset
from jaxdet.data.formats import FORMATS, coco_json
from jaxdet.data.layout import TRAINING
from jaxdet.data.opening import absolute
from jaxdet.data.splits import HOLDOUT, Splits, source_options
from jaxdet.data.writers import coco
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.outputs import Output
from jaxdet.prediction import RESULTS, predict_files
from jaxdet.runtime import cache_dir, tune_process
from jaxdet.structs import Instances
from jaxdet.training.journal import read_scores
from jaxdet.training.workdir import Workdir
from jaxdet.viz.drawing import DRAWN_SCORE

log = logging.getLogger(__name__)


def _load(flags: Namespace) -> Model:
    if flags.weights is not None and not flags.config:
        raise UserError("--weights needs its --config, such as faster_rcnn:torchvision.")
    if flags.config and flags.workdir:
        log.info("Fields come from the workdir and from overrides; --config only vouches for code.")
    return api.load(
        flags.workdir or flags.config,
        weights=flags.weights,
        names=flags.names,
        checkpoint=flags.checkpoint,
        overrides=flags.overrides,
        config=flags.config,
        trust_code=flags.trust_code,
    )


def train(flags: Namespace) -> None:
    overrides = flags.overrides | ({"init.names": flags.names} if flags.names else {})
    model = api.train(load_config(flags.config, overrides), flags.workdir)
    for split in model.config.data.eval_splits:
        if scores := read_scores(Workdir(flags.workdir), model.step, split):
            print_scores(scores, model, f"Step {model.step} on '{split}'")


def evaluate(flags: Namespace) -> None:
    scores_file, results_file = (_result_file(flags, name) for name in ("json", "results"))
    model = _load(flags)
    if results_file and model.class_names != model.config.data.class_names:
        raise UserError(
            "--results: COCO's file needs classes, and proposals have none. Use predict."
        )
    split, dataset = _to_score(flags, model)
    results = coco.Results(dataset) if results_file else None

    def record(index: int, found: Instances) -> None:
        if results:
            size = dataset.records[index].size
            results.add(index, found, None if found.masks is None else model.rles(found, size))

    scores, _, _ = model.evaluate(dataset, record)
    subject = Path(flags.weights).name if flags.weights else f"Step {model.step}"
    title = f"{subject} on '{split}', {len(dataset)} images"
    print_scores(scores, model, title, dataset.most_objects())
    if scores_file:
        scores_file.parent.mkdir(parents=True, exist_ok=True)
        scores_file.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")
    if results and results_file:
        results_file.parent.mkdir(parents=True, exist_ok=True)
        results.write(results_file)


def _to_score(flags: Namespace, model: Model) -> tuple[str, Dataset]:
    data, splits = model.config.data, Splits(model.config)
    stored = Workdir(flags.workdir).read_config() if flags.workdir else None
    is_other = not stored or Path(data.path).name != Path(stored["data"]["path"]).name
    split = flags.split or _default_split(splits, data, is_other)
    if split == HOLDOUT and not _is_own_holdout(splits, data):
        raise UserError(
            "This run held out no such images: the data, its splits or the seed are not those "
            "that it trained with.\nName one of the dataset's own splits with --split."
        )
    dataset = splits.for_scoring(split, data.class_names)
    if not is_other:
        splits.warn_if_trained_on(split)
    elif stored and os.path.exists(stored["data"]["path"]):  # Another dataset may repeat that one.
        with contextlib.suppress(UserError):
            Splits(complete(stored)).warn_if_trained_on(split, dataset)
    return split, dataset


def _result_file(flags: Namespace, name: str) -> Path | None:
    if not getattr(flags, name):
        return None
    file = Path(getattr(flags, name)).expanduser()
    inputs = [Path(path).expanduser() for path in (flags.weights, flags.names) if path]
    inputs += [(run := Workdir(flags.workdir)).config, run.metrics] if flags.workdir else []
    if file.is_dir() or file.resolve() in [path.resolve() for path in inputs]:
        raise UserError(
            f"--{name}: {file} is a folder, or one of the run's own files. Name another."
        )
    if file.is_file() and coco_json.resembles(file):
        raise UserError(f"--{name}: {file} holds a dataset's annotations. Name another file.")
    return file


def _default_split(splits: Splits, data: ConfigDict, is_other: bool) -> str:
    """The run's first. Of another dataset, the split that is named or is there to be scored."""
    source, first = splits.source, (*data.eval_splits, "val")[0]
    if is_other and not (first == HOLDOUT and _is_own_holdout(splits, data)):
        only = next(iter(source.splits)) if len(source.splits) == 1 else None
        choices = (
            source.named,
            source.find(first),
            source.find("val"),
            None if only in TRAINING else only,
        )
        first = next(filter(None, choices), first)
    return first if first == HOLDOUT else source.require(first)


def _is_own_holdout(splits: Splits, data: ConfigDict) -> bool:
    with contextlib.suppress(UserError):
        return HOLDOUT in data.eval_splits and splits.fingerprint() == data.fingerprint
    return False


def predict(flags: Namespace) -> None:
    threshold = DRAWN_SCORE if flags.threshold is None else flags.threshold
    if not 0 <= threshold <= 1:
        raise UserError(f"--threshold is {threshold}. Give a score from 0 to 1.")
    output = Path(flags.output).expanduser()
    images, detections = predict_files(
        _load(flags), Path(flags.input).expanduser(), output, threshold
    )
    print(f"{detections} detections in {images} image(s): {output / RESULTS}")


def check(flags: Namespace) -> None:
    from jaxdet import checking  # Matplotlib takes a second to import.
    from jaxdet.cli import audit

    tune_process()
    config = load_config(flags.config, flags.overrides)
    folder = Path(flags.output or Path(flags.workdir or cache_dir(), "check")).expanduser()
    output = Output(folder)
    if flags.output or flags.workdir:
        _refuse_inside(folder, config)
    data = checking.audit_data(config)
    audit.print_data(data)
    try:
        setup = checking.audit_config(config, data.splits)
    except UserError as error:
        raise UserError("\n".join(dict.fromkeys([*data.faults, str(error)]))) from error
    audit.print_setup(setup)
    pictures = checking.pictures(data, setup)
    output.check([*pictures], [])
    print("\nPictures:")
    for name, content in pictures.items():
        output.write(name, content)
        print(f"  {folder / name}")
    if data.faults:
        raise UserError("\n".join(data.faults))


def convert(flags: Namespace) -> None:
    overrides = flags.overrides | ({"data.path": flags.input} if flags.input else {})
    if not flags.config and "data.path" not in overrides:
        raise UserError("convert needs a dataset: give --input, or a --config.")
    config = load_config(flags.config, overrides) if flags.config else override({}, overrides)
    folder = Path(flags.output).expanduser()
    converting.check_destination(folder)
    _refuse_inside(folder, config)
    splits = Splits(config)
    names = [splits.source.require(name) for name in flags.split or splits.source.splits]
    datasets = {name: splits.split(name) for name in names}
    converting.convert(datasets, flags.format, folder)
    for name, dataset in datasets.items():
        print(f"{name}: {len(dataset)} images, {len(dataset.objects)} boxes")
    print(f"Written as {FORMATS[flags.format].title} to {folder}")


def _refuse_inside(folder: Path, config: ConfigDict) -> None:
    """What is written there would be read as part of the dataset."""
    for dataset in source_options(config.data).datasets():
        root = Path(absolute(dataset.path)).resolve()
        if dataset.path and folder.resolve().is_relative_to(root):
            raise UserError(
                f"--output: {folder} is inside the dataset. Choose a folder outside it."
            )


COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "check": check,
    "convert": convert,
}
