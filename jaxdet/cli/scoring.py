"""The command `eval`."""

import contextlib
import json
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet.cli.models import load_model
from jaxdet.cli.tables import print_scores
from jaxdet.config import complete
from jaxdet.data.dataset import Dataset
from jaxdet.data.formats import coco_json
from jaxdet.data.layout import TRAINING
from jaxdet.data.splits import HOLDOUT, SAMPLE, Splits
from jaxdet.data.writers import coco, valid
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.tfod.project import is_pipeline, read_project
from jaxdet.outputs import Output
from jaxdet.structs import Instances
from jaxdet.training.scoring import await_checkpoint, follow
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


def evaluate(flags: Namespace) -> None:
    scores_file, results_file = (_result_file(flags, name) for name in ("json", "results"))
    if flags.follow:
        _follow(flags, scores_file)
        return
    if flags.weights and is_pipeline(flags.config) and flags.split not in ("train", SAMPLE):
        project = read_project(flags.config, flags.overrides, for_training=False)
        project.require("eval")
        if not flags.names:
            project.require("label_map")
    model = load_model(flags)
    if (results_file or flags.valid) and model.class_names != model.config.data.class_names:
        raise UserError("Result files need classes, and proposals have none. Use predict.")
    if output := flags.valid and Output(Path(flags.valid).expanduser()):
        output.check(valid.file_names(model.class_names), [])
    split, dataset = _to_score(flags, model, only_detect=bool(results_file or output))
    results = coco.Results(dataset) if results_file else None

    def record(index: int, found: Instances) -> None:
        if results:
            size = dataset.records[index].size
            results.add(index, found, None if found.masks is None else model.rles(found, size))

    if len(dataset.objects):
        scores, _, detections = model.evaluate(dataset, record)
        files = ", ".join(Path(path).name for path in flags.weights or ())
        title = f"{files or f'Step {model.step}'} on '{split}', {len(dataset)} images"
        print_scores(scores, model, title, dataset.most_objects())
        _write_scores(scores_file, scores)
    else:
        log.warning("The split '%s' has no labels: its results are written, but not scored.", split)
        detections = _detect(model, dataset, record)
    if results and results_file:
        results_file.parent.mkdir(parents=True, exist_ok=True)
        results.write(results_file)
    for name, content in valid.result_files(dataset, detections).items() if output else ():
        output.write(name, content)


def _write_scores(file: Path | None, scores: dict[str, float]) -> None:
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def _follow(flags: Namespace, scores_file: Path | None) -> None:
    """It may start before the run does."""
    if not flags.workdir or flags.results or flags.valid or flags.checkpoint != "best":
        raise UserError("--follow takes a --workdir, and no --results, --valid or --checkpoint.")
    if not flags.timeout >= 0:
        raise UserError(f"--timeout is {flags.timeout}. Give the seconds to wait.")
    workdir = Workdir(flags.workdir)
    log.info("Following %s.", workdir.path)
    await_checkpoint(workdir, 0, flags.timeout)
    model = load_model(Namespace(**vars(flags) | dict(checkpoint="latest")))
    for figures in follow(model, workdir, *_to_score(flags, model, False), flags.timeout):
        _write_scores(scores_file, {k: x for k, x in figures.items() if not k.startswith("loss")})


def _detect(
    model: Model, dataset: Dataset, each: Callable[[int, Instances], None]
) -> list[Instances]:
    detections, size = list[Instances](), model.config.eval.batch_size
    for start in range(0, len(dataset), size):
        for found in model.predict(r.pixels() for r in dataset.records[start : start + size]):
            each(len(detections), found)
            detections.append(found.replace(masks=None))
    return detections


def _to_score(flags: Namespace, model: Model, only_detect: bool) -> tuple[str, Dataset]:
    """With `only_detect`, a split that has no labels will do."""
    data, splits = model.config.data, Splits(model.config)
    stored = Workdir(flags.workdir).read_config() if flags.workdir else None
    is_other = not stored or Path(data.path).name != Path(stored["data"]["path"]).name
    split = flags.split or _default_split(splits, data, is_other)
    if split == HOLDOUT and not _is_own_holdout(splits, data):
        raise UserError(
            "This run held out no such images: the data, its splits or the seed are not those "
            "that it trained with.\nName one of the dataset's own splits with --split."
        )
    if only_detect and not flags.json and not len(splits.split(split).objects):
        return split, splits.split(split).for_model(data.class_names)
    dataset = model.for_scoring(splits.thinned(split), f"The split '{split}'")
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
    inputs = [Path(path).expanduser() for path in (*(flags.weights or ()), flags.names) if path]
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
