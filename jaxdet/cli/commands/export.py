"""The command `export`."""

import logging
from argparse import Namespace
from pathlib import Path

from jaxdet import api, devices
from jaxdet.cli.inputs import load_model, paths
from jaxdet.data.converting import check_destination
from jaxdet.errors import UserError
from jaxdet.interop.darknet.export import darknet_files
from jaxdet.interop.portable import destinations
from jaxdet.outputs import Output
from jaxdet.training import checkpoints, start
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


def run(flags: Namespace) -> None:
    has_darknet_flags = flags.cut is not None or flags.fold_norm or flags.clear_counter
    if has_darknet_flags and flags.format != "darknet":
        raise UserError("--cut, --fold_norm and --clear_counter are for --format=darknet.")
    write = {"darknet": _as_darknet, "workdir": _as_workdir}.get(flags.format, _as_portable)
    for path in write(flags, Path(flags.output).expanduser()):
        print(path)


def _as_portable(flags: Namespace, path: Path) -> list[Path]:
    path = destinations(flags.format, path)[0]
    Output(path.parent).check([path.name], paths(*flags.weights or ()))
    files, agreement = api.export(load_model(flags), flags.format, path)
    log.info("The export has been run: %s.", agreement)
    return files


def _as_darknet(flags: Namespace, path: Path) -> list[Path]:
    """A file, with its cfg and names beside it; or a folder for the three."""
    if flags.cut is not None and flags.cut < 1:
        raise UserError(f"--cut is {flags.cut}. Give the number of layers to keep.")
    if path.is_dir() or not path.suffix:
        path /= "model.weights"
    stem = path.stem if path.suffix in (".weights", ".cfg") else path.name
    options = dict(cut=flags.cut or 0, fold_norm=flags.fold_norm, clear_counter=flags.clear_counter)
    files = darknet_files(load_model(flags), stem, **options)
    names = [stem + suffix for suffix in files]
    if path.suffix != ".cfg":  # The weights come first, and take the name as it was given.
        names[0] = path.name
    output = Output(path.parent)
    output.check(names, paths(*flags.weights or (), flags.config, flags.names))
    for name, content in zip(names, files.values(), strict=True):
        output.write(name, content)
    return [path.with_name(name) for name in names]


def _as_workdir(flags: Namespace, path: Path) -> list[Path]:
    """One checkpoint, which may be a mean of several, with a fresh optimiser."""
    if flags.weights:
        raise UserError("--format=workdir takes --workdir and --checkpoint, and no --weights.")
    check_destination(path)
    model, workdir = load_model(flags), Workdir(path)
    trees = devices.on_host(start.placed(model.config, model.variables).trees())
    with workdir.claim():
        workdir.write_config(model.config)
        checkpoints.write(workdir, checkpoints.Checkpoint(model.step, trees, []))
    return [path]
