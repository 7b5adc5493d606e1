"""The command `convert`."""

import logging
from argparse import Namespace
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet.cli.inputs import read_config, refuse_inside_dataset
from jaxdet.config_files import Overrides
from jaxdet.config_writing import as_python
from jaxdet.data import converting
from jaxdet.data.formats import FORMATS
from jaxdet.data.splits import Splits
from jaxdet.errors import UserError

log = logging.getLogger(__name__)


def run(flags: Namespace) -> None:
    overrides = flags.overrides | ({"data.path": flags.input} if flags.input else {})
    convert = _convert_config if flags.format == "config" else _convert_dataset
    convert(flags, overrides, Path(flags.output).expanduser())


def _convert_dataset(flags: Namespace, overrides: Overrides, folder: Path) -> None:
    if not flags.config and "data.path" not in overrides:
        raise UserError("convert needs a dataset: give --input, or a --config.")
    project, config = read_config(flags.config or ConfigDict(), overrides)
    if project:
        project.require("train", "eval", "label_map")
    converting.check_destination(folder)
    refuse_inside_dataset(folder, config)
    splits = Splits(config)
    names = [splits.source.require(name) for name in flags.split or splits.source.splits]
    datasets = {name: splits.split(name) for name in names}
    converting.convert(datasets, flags.format, folder)
    for name, dataset in datasets.items():
        print(f"{name}: {len(dataset)} images, {len(dataset.objects)} boxes")
    print(f"Written as {FORMATS[flags.format].title} to {folder}")


def _convert_config(flags: Namespace, overrides: Overrides, path: Path) -> None:
    if not flags.config or path.suffix != ".py":
        raise UserError("--format=config needs a --config, and an --output that ends in .py.")
    if path.exists():
        raise UserError(f"--output: {path} exists. Choose another name.")
    project, config = read_config(flags.config, overrides)
    if project:
        project.report()
        for _, message in project.absent:
            log.warning("%s", message)
    text = as_python(config)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"Written as a config to {path}")
