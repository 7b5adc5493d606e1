"""The command `eval`."""

import json
import logging
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxdet import api, evaluation, hosts
from jaxdet.cli.models import load_model
from jaxdet.cli.tables import print_model_scores, print_scores
from jaxdet.config import complete
from jaxdet.conventions import detection_limit
from jaxdet.data.dataset import Dataset
from jaxdet.data.files import opening
from jaxdet.data.formats import coco_json
from jaxdet.data.results import read_results
from jaxdet.data.splits import SAMPLE, Splits
from jaxdet.data.writers import coco, valid
from jaxdet.errors import UserError
from jaxdet.evaluation.masks import MaskScores
from jaxdet.inference import Model
from jaxdet.interop.tfod.project import is_pipeline, read_project
from jaxdet.outputs import Output
from jaxdet.structs import Instances
from jaxdet.training import eval_data
from jaxdet.training.provenance import fingerprint
from jaxdet.training.scoring import await_checkpoint, follow
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)

# How a file starts that each flag may replace. An empty one will do.
_EARLIER = {
    "json": re.compile(r'\s*(\Z|{\s*(}|"[^"]*A[PR]\w*":))'),
    "results": re.compile(r'\s*(\Z|\[\s*(]|{.*"score"))', re.DOTALL),
}


def evaluate(flags: Namespace) -> None:
    if not (flags.workdir or flags.weights or flags.detections):
        raise UserError(
            "eval needs --workdir or --weights; or, to score a COCO results file, --detections."
        )
    if flags.threshold is not None and not flags.errors:
        raise UserError("--threshold goes with --errors. AP is over all scores.")
    scores_file, results_file = (_result_file(flags, name) for name in ("json", "results"))
    if flags.follow:
        _follow(flags, scores_file)
    elif flags.detections:
        _write_scores(scores_file, _score_file(flags))
    else:
        _write_scores(scores_file, _score_model(flags, results_file))


def _score_model(flags: Namespace, results_file: Path | None) -> dict[str, float]:
    if flags.weights and is_pipeline(flags.config or "") and flags.split not in ("train", SAMPLE):
        project = read_project(flags.config, flags.overrides, for_training=False)
        project.require("eval")
        if not flags.names:
            project.require("label_map")
    model = load_model(flags)
    hosts.check_same({"the checkpoint": model.step, "the overrides": flags.overrides})
    if (results_file or flags.valid) and model.class_names != model.config.data.class_names:
        raise UserError("Result files need classes, and proposals have none. Use predict.")
    if output := flags.valid and Output(Path(flags.valid).expanduser()):
        output.check(valid.file_names(model.class_names), [])
    needs_labels = flags.json or flags.errors or flags.against or not (results_file or output)
    split, dataset = _to_score(flags, model, may_lack_labels=not needs_labels)
    hosts.check_same({f"the split '{split}'": fingerprint(dataset)})
    results, scores = coco.Results(dataset) if results_file else None, dict[str, float]()

    def record(index: int, found: Instances) -> None:
        if results:
            size = dataset.records[index].size
            results.add(index, found, None if found.masks is None else model.rles(found, size))

    if len(dataset.objects):
        scores, _, detections = model.evaluate(dataset, record)
        files = ", ".join(Path(path).name for path in flags.weights or ())
        title = f"{files or f'Step {model.step}'} on '{split}', {len(dataset)} images"
        print_model_scores(scores, model, title, dataset.most_objects())
    else:
        log.warning("The split '%s' has no labels: its results are written, but not scored.", split)
        detections = _detect(model, dataset, record)
    if results and results_file:
        others = hosts.on_each(lambda: b"" if hosts.is_main() else results.rows())
        _write_results(results_file, results, others)
    if output and hosts.is_main():
        for name, content in valid.result_files(dataset, detections).items():
            output.write(name, content)
    return scores | _analyse(flags, split, dataset, detections, model.config)


def _score_file(flags: Namespace) -> dict[str, float]:
    """It needs the dataset's labels, and not its images."""
    for name in ("results", "valid", "names", "tile", "flip", "scales", "checkpoint"):
        if getattr(flags, name) not in (None, "best"):
            raise UserError(f"--{name} is for a model, and --detections scores a file.")
    config = api.load_config(flags.config or ConfigDict(), flags.overrides)
    data, settings, path = config.data, config.eval, Path(flags.detections).expanduser()
    splits = Splits(config, "labels")
    split = flags.split or eval_data.default_split(splits, data, is_other=True)
    dataset = splits.for_scoring(split, splits.split(split).class_names)
    found, masks = read_results(path, dataset, bool(data.classes or data.ignore_classes))
    names, truths = dataset.class_names, [dataset.truth(index) for index in range(len(dataset))]
    limit = settings.max_detections or detection_limit(dataset.most_objects())
    outlined = MaskScores(names, limit)
    for index, rles in enumerate(masks if masks and dataset.has_masks else ()):
        outlined.add(index, *dataset.outlined_truth(index), found[index], rles)
    scores = evaluation.score(truths, found, names, settings.protocols, settings.voc_iou, limit)
    scores |= outlined.scores()
    print_scores(scores, config, names, f"{path.name} on '{split}', {len(dataset)} images")
    return scores | _analyse(flags, split, dataset, found, config)


def _analyse(
    flags: Namespace,
    split: str,
    dataset: Dataset,
    found: Sequence[Instances],
    config: ConfigDict,
) -> dict[str, float]:
    """Print what `--errors` and `--against` ask for, and give its figures."""
    if not (flags.errors or flags.against):
        return {}
    from jaxdet.analysis import Analysis  # pandas and Matplotlib take a second to import.
    from jaxdet.cli import analysis as printing
    from jaxdet.reports import rivals

    analysis = Analysis.of(config, dataset, found, flags.threshold)
    figures = printing.print_errors(analysis) if flags.errors else {}
    if flags.against:
        trust = dict(config=flags.config, trust_code=flags.trust_code)
        other = rivals.analysed(flags.against, split, dataset, **trust)
        figures |= printing.print_difference(analysis.against(other), flags.against)
    return figures


@hosts.main_only
def _write_results(file: Path, results: coco.Results, others: list[bytes]) -> None:
    for rows in others:
        results.extend(rows)
    file.parent.mkdir(parents=True, exist_ok=True)
    results.write(file)


@hosts.main_only
def _write_scores(file: Path | None, scores: dict[str, float]) -> None:
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def _follow(flags: Namespace, scores_file: Path | None) -> None:
    """It may start before the run does."""
    others = flags.results, flags.valid, flags.errors, flags.against, flags.checkpoint != "best"
    if not flags.workdir or any(others):
        raise UserError(
            "--follow takes a --workdir, and no --results, --valid, --checkpoint or analysis."
        )
    if jax.process_count() > 1:
        raise UserError("--follow runs in one process. Start just one.")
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
    def own_share() -> list[dict[str, Any]]:
        own, size, kept = hosts.share(len(dataset)), model.config.eval.batch_size, []
        for chunk in (own[start : start + size] for start in range(0, len(own), size)):
            images = (dataset.records[index].pixels() for index in chunk)
            for index, found in zip(chunk, model.predict(images), strict=True):
                each(index, found)
                kept.append(vars(found.replace(masks=None)))
        return kept

    return [Instances(**fields) for share in hosts.on_each(own_share) for fields in share]


def _to_score(flags: Namespace, model: Model, may_lack_labels: bool) -> tuple[str, Dataset]:
    trained = complete(Workdir(flags.workdir).read_config()) if flags.workdir else None
    return eval_data.to_score(model, flags.split, trained, may_lack_labels)


def _result_file(flags: Namespace, name: str) -> Path | None:
    if not getattr(flags, name):
        return None
    file = Path(getattr(flags, name)).expanduser()
    given = *(flags.weights or ()), flags.names, flags.detections, flags.against
    inputs = [Path(path).expanduser() for path in given if path]
    inputs += [(run := Workdir(flags.workdir)).config, run.metrics] if flags.workdir else []
    if file.is_dir() or file.resolve() in [path.resolve() for path in inputs]:
        raise UserError(
            f"--{name}: {file} is a folder, or one of the run's own files or inputs. Name another."
        )
    if file.is_file() and coco_json.resembles(file):
        raise UserError(f"--{name}: {file} holds a dataset's annotations. Name another file.")
    if file.is_file() and not _EARLIER[name].match(opening(file)):
        raise UserError(f"--{name}: {file} is not what eval writes there. Name another file.")
    return file
