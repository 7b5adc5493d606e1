"""The command `eval`: of a model, of a results file, or of each checkpoint of a run."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxdet import api, hosts
from jaxdet.cli import score_files
from jaxdet.cli.inputs import load_model
from jaxdet.cli.tables import print_model_scores, print_scores
from jaxdet.config import complete
from jaxdet.data.dataset import Dataset
from jaxdet.data.splits import SAMPLE
from jaxdet.data.writers import valid
from jaxdet.data.writers.coco_results import ResultsWriter
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.tfod.project import is_pipeline, read_project
from jaxdet.outputs import Output
from jaxdet.prediction.datasets import predict_dataset, score_results
from jaxdet.structs import Instances
from jaxdet.training import eval_data
from jaxdet.training.provenance import fingerprint
from jaxdet.training.scoring import await_checkpoint, follow
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


def run(flags: Namespace) -> None:
    if not (flags.workdir or flags.weights or flags.detections):
        raise UserError(
            "eval needs --workdir or --weights; or, to score a COCO results file, --detections."
        )
    if flags.threshold is not None and not flags.errors:
        raise UserError("--threshold goes with --errors. AP is over all scores.")
    scores_file = score_files.destination(flags, "json")
    results_file = score_files.destination(flags, "results")
    if flags.follow:
        _follow(flags, scores_file)
    elif flags.detections:
        score_files.write_scores(scores_file, _score_file(flags))
    else:
        score_files.write_scores(scores_file, _score_model(flags, results_file))


def _score_model(flags: Namespace, results_file: Path | None) -> dict[str, float]:
    _require_project_files(flags)
    model = load_model(flags)
    hosts.check_same({"the checkpoint": model.step, "the overrides": flags.overrides})
    writes_detections = bool(results_file or flags.valid)
    if writes_detections and model.class_names != model.config.data.class_names:
        raise UserError("Result files need classes, and proposals have none. Use predict.")
    valid_folder = Output(Path(flags.valid).expanduser()) if flags.valid else None
    if valid_folder:
        valid_folder.check(valid.file_names(model.class_names), [])
    may_lack_labels = writes_detections and not (flags.json or flags.errors or flags.against)
    split, dataset = _to_score(flags, model, may_lack_labels)
    hosts.check_same({f"the split '{split}'": fingerprint(dataset)})
    results = ResultsWriter(dataset) if results_file else None

    def record(index: int, found: Instances) -> None:
        if results:
            size = dataset.records[index].size
            results.add(index, found, None if found.masks is None else model.rles(found, size))

    if len(dataset.objects):
        scores, _, detections = model.evaluate(dataset, record)
        subject = ", ".join(Path(path).name for path in flags.weights or ()) or f"Step {model.step}"
        print_model_scores(scores, model, _title(subject, split, dataset), dataset.most_objects())
    else:
        log.warning("The split '%s' has no labels: its results are written, but not scored.", split)
        scores, detections = {}, predict_dataset(model, dataset, record)
    if results and results_file:
        score_files.write_results(results_file, results)
    if valid_folder and hosts.is_main():
        for name, content in valid.result_files(dataset, detections).items():
            valid_folder.write(name, content)
    return scores | _analyse(flags, split, dataset, detections, model.config)


def _require_project_files(flags: Namespace) -> None:
    """Name what a `pipeline.config` lacks for scoring, before its weights are read."""
    if flags.weights and is_pipeline(flags.config or "") and flags.split not in ("train", SAMPLE):
        project = read_project(flags.config, flags.overrides, for_training=False)
        project.require("eval")
        if not flags.names:
            project.require("label_map")


def _score_file(flags: Namespace) -> dict[str, float]:
    for name in ("results", "valid", "names", "tile", "flip", "scales", "checkpoint"):
        if getattr(flags, name) not in (None, "best"):
            raise UserError(f"--{name} is for a model, and --detections scores a file.")
    config = api.load_config(flags.config or ConfigDict(), flags.overrides)
    path = Path(flags.detections).expanduser()
    split, dataset = eval_data.labels_to_score(config, flags.split)
    scores, found = score_results(path, dataset, config)
    print_scores(scores, config, dataset.class_names, _title(path.name, split, dataset))
    return scores | _analyse(flags, split, dataset, found, config)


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
    split, dataset = _to_score(flags, model)
    for figures in follow(model, workdir, split, dataset, flags.timeout):
        scores = {key: value for key, value in figures.items() if not key.startswith("loss")}
        score_files.write_scores(scores_file, scores)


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
    from jaxdet.cli.analysis import print_difference, print_errors
    from jaxdet.reports import rivals

    analysis = Analysis.of(config, dataset, found, flags.threshold)
    figures = print_errors(analysis) if flags.errors else {}
    if flags.against:
        trust = dict(config=flags.config, trust_code=flags.trust_code)
        other = rivals.analysed(flags.against, split, dataset, **trust)
        figures |= print_difference(analysis.against(other), flags.against)
    return figures


def _to_score(flags: Namespace, model: Model, may_lack_labels: bool = False) -> tuple[str, Dataset]:
    trained = complete(Workdir(flags.workdir).read_config()) if flags.workdir else None
    return eval_data.to_score(model, flags.split, trained, may_lack_labels)


def _title(subject: str, split: str, dataset: Dataset) -> str:
    return f"{subject} on '{split}', {len(dataset)} images"
