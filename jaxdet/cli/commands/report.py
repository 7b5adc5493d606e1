"""The command `report`."""

from argparse import Namespace

from jaxdet.reports import report


def run(flags: Namespace) -> None:
    names = ("split", "threshold", "against", "checkpoint", "overrides", "config", "trust_code")
    print(report(flags.workdir, **{name: getattr(flags, name) for name in names}))
