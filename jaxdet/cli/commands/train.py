"""The command `train`."""

from argparse import Namespace

from jaxdet import api, hosts
from jaxdet.cli.tables import print_model_scores
from jaxdet.training.journal import read_scores
from jaxdet.training.workdir import Workdir


def run(flags: Namespace) -> None:
    overrides = flags.overrides | ({"init.names": flags.names} if flags.names else {})
    model = api.train(flags.config, flags.workdir, overrides=overrides)
    if not hosts.is_main():  # The others may not see the workdir.
        return
    for split in model.config.data.eval_splits:
        if scores := read_scores(Workdir(flags.workdir), model.step, split):
            print_model_scores(scores, model, f"Step {model.step} on '{split}'")
