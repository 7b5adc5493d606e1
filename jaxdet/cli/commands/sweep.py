"""The command `sweep`."""

from argparse import Namespace
from pathlib import Path

from jaxdet.cli.analysis import print_frame
from jaxdet.sweeps.running import sweep


def run(flags: Namespace) -> None:
    table = sweep(flags.config, flags.workdir, overrides=flags.overrides, trial=flags.trial)
    print_frame(table.drop(columns="best trial").set_index("rank"))
    folder = Path(flags.workdir).expanduser()
    if best := table["best trial"][0]:
        print(f"\nThe best trial: {folder / best}")
    print(f"The table and its plot: {folder / 'results.csv'}, {folder / 'results.png'}")
