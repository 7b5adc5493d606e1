"""The command `check`."""

from argparse import Namespace
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet import checking
from jaxdet.checking.layers import layers_of
from jaxdet.cli import audit
from jaxdet.cli.inputs import read_config, refuse_inside_dataset
from jaxdet.errors import UserError
from jaxdet.interop import foreign
from jaxdet.outputs import Output
from jaxdet.runtime import cache_dir, tune_process


def run(flags: Namespace) -> None:
    tune_process()
    project, config = read_config(flags.config, flags.overrides)
    if project:
        audit.print_account(project)
        if (file := foreign.file_of(config.init.checkpoint)) and file.is_file():
            checking.try_start(config, foreign.initial_weights(file, config))
    if project and any(need != "checkpoint" for need, _ in project.absent):
        audit.print_network(config, checking.try_network(config))
    elif config.model.name == "yolo" and config.init.classes and not config.data.path:
        audit.print_layers(config, layers_of(config, config.init.classes))
        print("\nTo audit a dataset too, give --config.data.path.")
    else:
        _check_with_data(flags, config)


def _check_with_data(flags: Namespace, config: ConfigDict) -> None:
    """It tells all that it can before it stops for a fault of the data."""
    folder = Path(flags.output or Path(flags.workdir or cache_dir(), "check")).expanduser()
    output = Output(folder)
    if flags.output or flags.workdir:
        refuse_inside_dataset(folder, config)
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
