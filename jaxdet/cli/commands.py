"""The commands. Results go to standard output, and all else to standard error."""

import json
import logging
import os
import signal
from argparse import Namespace
from pathlib import Path

import cv2
from ml_collections import ConfigDict

from jaxdet import api, hosts
from jaxdet.api import load_config
from jaxdet.cli.exporting import export
from jaxdet.cli.models import load_model
from jaxdet.cli.scoring import evaluate
from jaxdet.cli.tables import print_model_scores
from jaxdet.config_files import Overrides, override
from jaxdet.config_writing import as_python
from jaxdet.data import converting
from jaxdet.data.formats import FORMATS
from jaxdet.data.opening import absolute
from jaxdet.data.splits import Splits, source_options
from jaxdet.detectors.yolo import is_classifier
from jaxdet.errors import UserError, suggest
from jaxdet.interop import foreign
from jaxdet.interop.tfod.project import Project, is_pipeline, read_project
from jaxdet.outputs import Output
from jaxdet.prediction import predict_files, results
from jaxdet.runtime import cache_dir, tune_process
from jaxdet.training.journal import read_scores
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


def train(flags: Namespace) -> None:
    overrides = flags.overrides | ({"init.names": flags.names} if flags.names else {})
    model = api.train(flags.config, flags.workdir, overrides=overrides)
    for split in model.config.data.eval_splits if hosts.is_main() else ():
        if scores := read_scores(Workdir(flags.workdir), model.step, split):
            print_model_scores(scores, model, f"Step {model.step} on '{split}'")


def sweep(flags: Namespace) -> None:
    from jaxdet.cli.analysis import print_frame  # pandas and Matplotlib take a second to import.
    from jaxdet.sweeps import running

    table = running.sweep(flags.config, flags.workdir, overrides=flags.overrides, trial=flags.trial)
    print_frame(table.drop(columns="best trial").set_index("rank"))
    folder = Path(flags.workdir).expanduser()
    if best := table["best trial"][0]:
        print(f"\nThe best trial: {folder / best}")
    print(f"The table and its plot: {folder / 'results.csv'}, {folder / 'results.png'}")


def report(flags: Namespace) -> None:
    from jaxdet import reports

    names = ("split", "threshold", "against", "checkpoint", "overrides", "config", "trust_code")
    print(reports.report(flags.workdir, **{name: getattr(flags, name) for name in names}))


def predict(flags: Namespace) -> None:
    formats = {name.strip() for given in flags.format or () for name in given.split(",")}
    for name in formats - {*results.FORMATS}:
        raise UserError(f"--format: there is no '{name}'. {suggest(name, results.FORMATS)}")
    model, output = load_model(flags), Path(flags.output).expanduser()
    threshold = model.config.eval.threshold if flags.threshold is None else flags.threshold
    if 0 < threshold < (least := model.config.model.get("nms", {}).get("score_threshold", 0)):
        log.warning("NMS drops scores up to %g. Lower model.nms.score_threshold too.", least)
    source = Path(flags.input).expanduser()
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Quiet: a fault gets our own message.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Keep what has been found.
    try:
        totals = predict_files(model, source, output, threshold, formats, drawn=not flags.no_draw)
    finally:
        signal.signal(signal.SIGTERM, before)
    listing = output / results.RESULTS
    if is_classifier(model.config.model):
        for row in json.loads(listing.read_bytes()):
            print(f"{row['file']}  {row['score']:7.2%}  {row['class']}")
    seen = {"image(s)": totals.images, "frame(s) of video": totals.frames}
    where = " and ".join(f"{count} {what}" for what, count in seen.items() if count)
    print(f"{totals.detections} detections in {where}, at threshold {threshold:g}: {listing}")
    if totals.unreadable:
        log.warning("Files that could not be read: %d", totals.unreadable)


def _read(name: str, overrides: Overrides) -> tuple[Project | None, ConfigDict]:
    """A config, with its project if it is a `pipeline.config`."""
    if is_pipeline(name):
        project = read_project(name, overrides)
        return project, project.config
    return None, load_config(name, overrides)


def check(flags: Namespace) -> None:
    from jaxdet import checking  # Matplotlib takes a second to import.
    from jaxdet.checking.layers import layers_of
    from jaxdet.cli import audit

    tune_process()
    project, config = _read(flags.config, flags.overrides)
    if project:
        audit.print_account(project)
        if (file := foreign.file_of(config.init.checkpoint)) and file.is_file():
            checking.try_start(config, foreign.initial_weights(file, config))
        if any(need != "checkpoint" for need, _ in project.absent):
            audit.print_network(config, checking.try_network(config))
            return
    if config.model.name == "yolo" and config.init.classes and not config.data.path:
        audit.print_layers(config, layers_of(config, config.init.classes))
        print("\nTo audit a dataset too, give --config.data.path.")
        return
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
    if flags.format == "config":
        _convert_config(flags, overrides)
        return
    if not flags.config and "data.path" not in overrides:
        raise UserError("convert needs a dataset: give --input, or a --config.")
    project, config = (
        _read(flags.config, overrides) if flags.config else (None, override({}, overrides))
    )
    if project:
        project.require("train", "eval", "label_map")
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


def _convert_config(flags: Namespace, overrides: dict[str, str]) -> None:
    path = Path(flags.output).expanduser()
    if not flags.config or path.suffix != ".py":
        raise UserError("--format=config needs a --config, and an --output that ends in .py.")
    if path.exists():
        raise UserError(f"--output: {path} exists. Choose another name.")
    project, config = _read(flags.config, overrides)
    if project:
        project.report()
        for _, message in project.absent:
            log.warning("%s", message)
    text = as_python(config)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"Written as a config to {path}")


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
    "sweep": sweep,
    "report": report,
    "convert": convert,
    "export": export,
}
