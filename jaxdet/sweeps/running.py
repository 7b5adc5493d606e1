"""Running a sweep: all its trials are checked, and then each is trained by whoever claims it."""

import itertools
import logging
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pandas as pd
from ml_collections import ConfigDict

from jaxdet import api, config_files
from jaxdet.api import PathLike
from jaxdet.config import protocols_of
from jaxdet.config_files import Overrides
from jaxdet.errors import DivergedError, UserError, hushed
from jaxdet.sweeps import ranking, trials
from jaxdet.sweeps.folder import SweepFolder
from jaxdet.sweeps.spaces import MOST, Fields, Search, check_count
from jaxdet.sweeps.trials import Trial
from jaxdet.training import loop, resuming
from jaxdet.training.checkpoints import latest_step
from jaxdet.training.planning import Plan
from jaxdet.training.programs import Programs, signature
from jaxdet.training.stopping import History

if TYPE_CHECKING:
    from jaxdet.sweeps.adaptive import Searcher

log = logging.getLogger(__name__)


def sweep(
    config: ConfigDict | PathLike,
    workdir: PathLike,
    space: Iterable[Fields] | Search | None = None,
    *,
    overrides: Overrides | None = None,
    trial: int | None = None,
) -> pd.DataFrame:
    """Run a sweep, or what is left of it. Returns its settings, ranked.

    Args:
        space: The trials, in place of those of the config file's `sweep()`.
        overrides: Fields for every trial. They replace a trial's own.
        trial: Run only this one, counted from 0.
    """
    folder, pinned = SweepFolder(workdir), overrides or {}
    folder.check_usable()
    runner = _Runner(api.load_config(config), pinned, folder)
    space = config_files.load_sweep(config, MOST + 1) if space is None else space
    if isinstance(space, Search):
        from jaxdet.sweeps.adaptive import Searcher

        runner.search(Searcher(space, pinned), trial)
    else:
        given = list(itertools.islice(space, MOST + 1))
        check_count(len(given))
        runner.run_all(trials.listed(given, pinned, folder.known()), trial)
    return ranking.publish(folder)


def _chosen(count: int, only: int | None) -> Sequence[int]:
    if only is not None and not 0 <= only < count:
        raise UserError(f"--trial is {only}, but the sweep's trials are 0 to {count - 1}.")
    return range(count) if only is None else [only]


class _Runner:
    def __init__(self, base: ConfigDict, pinned: Overrides, folder: SweepFolder) -> None:
        self._base, self._pinned, self._folder, self._programs = base, pinned, folder, Programs()
        self._next_ranking = 0.0

    def run_all(self, every: list[Trial], only: int | None) -> None:
        numbers = _chosen(len(every), only)
        self._check(every, [every[number] for number in numbers])
        with self._folder.locked():
            self._folder.record(dict(enumerate(every)))
        for number in numbers:
            self._run(every[number], f"Trial {number} ({number + 1} of {len(every)})")

    def search(self, searcher: "Searcher", only: int | None) -> None:
        count, folder = searcher.search.trials, self._folder

        def drawn() -> dict[int, Trial]:
            """One from before the space was changed gives up its number, unless it lies in it."""
            return {k: trial for k, trial in folder.trials().items() if searcher.holds(trial)}

        numbers, begun = _chosen(count, only), drawn()
        own = [*searcher.extremes(), *(begun[number] for number in numbers if number in begun)]
        self._check([*own, *begun.values()], own)
        for number in numbers:
            with folder.locked():
                if number not in (known := drawn()):
                    known[number] = searcher.draw(number, folder.outcomes())
                folder.record(known)
            self._run(known[number], f"Trial {number} ({number + 1} of {count})", searcher)

    def _plan(self, trial: Trial) -> Plan:
        config, workdir = trial.config(self._base, self._pinned), self._folder.workdir(trial)
        with trial.blamed():
            run = api.plan(config, workdir.path)
            if not run.done and self._folder.outcome(trial).status == "diverged":
                # The verdict is that of its own config.
                resuming.check(workdir, run.config, run.fingerprints, run.done)
        return run

    def _check(self, every: Sequence[Trial], own: Sequence[Trial]) -> None:
        """The fields of all; and for those to be run here, the data, the weights and the step."""
        configs = {trial.name: trial.config(self._base, self._pinned) for trial in every}
        log.info("Checking %d trial(s).", len(configs))
        if len({(protocols_of(c)[0], c.data.eval_splits[:1]) for c in configs.values()}) > 1:
            raise UserError(
                "The trials differ in their first protocol or split, so none can be ranked."
            )
        # One that has begun stands for the others, lest the config have changed under them.
        begun = (t for t in every if latest_step(self._folder.workdir(t)) and t not in own)
        sound = set[str]()  # The signatures of the programs that have been traced.
        for trial in (*itertools.islice(begun, 1), *own):
            kind = signature(configs[trial.name])
            if kind in sound and not self._folder.workdir(trial).path.exists():
                continue
            with hushed():
                run = self._plan(trial)
                if not run.done and kind not in sound:
                    with trial.blamed():
                        loop.prepare(run, api.initial_weights, self._programs.of(run.config))
                    sound.add(kind)

    def _run(self, trial: Trial, title: str, searcher: "Searcher | None" = None) -> None:
        folder, title = self._folder, f"{title}: {trial.name}"

        def is_hopeless(history: History) -> bool:
            if searcher and searcher.is_hopeless(history, folder.outcomes()):
                folder.end(trial, "pruned", f"Under the others' median at step {max(history)}.")
                return True
            return False

        with folder.claim(trial) as is_ours:
            if not is_ours:
                log.info("%s is running in another process.", title)
                return
            if (status := folder.outcome(trial).status) in ("diverged", "pruned"):
                log.info("%s is skipped (%s).", title, status)
                return
            log.info("%s", title)
            try:
                loop.train(self._plan(trial), api.initial_weights, self._programs.of, is_hopeless)
            except DivergedError as error:
                folder.end(trial, "diverged", str(error).partition("\n")[0])
        if reason := folder.outcome(trial).reason:
            log.warning("%s: %s", trial.name, reason)
        # Ranking reads every trial, so in a large sweep it waits to take no more than a twentieth.
        if status == "unfinished" and (began := time.monotonic()) > self._next_ranking:
            ranking.publish(folder)
            self._next_ranking = began + 20 * (time.monotonic() - began)
