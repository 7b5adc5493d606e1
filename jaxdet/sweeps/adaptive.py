"""Adaptive search, by Optuna.

The trials' folders are the only record. A study is made from them for each question, so a killed
sweep leaves nothing stale behind, and any number of processes can ask.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdet.config_files import Overrides
from jaxdet.errors import UserError
from jaxdet.sweeps.folder import Outcome
from jaxdet.sweeps.spaces import Fields, Range, Search, values_of
from jaxdet.sweeps.trials import Trial, fields_of, folder_name
from jaxdet.training.stopping import History

try:
    import optuna
except ImportError as error:
    raise UserError("An adaptive search needs Optuna: pip install 'jaxdet[search]'.") from error

_State = optuna.trial.TrialState


class Searcher:
    def __init__(self, search: Search, pinned: Overrides) -> None:
        self.search, self._space = search, dict[str, Any]()
        for field, choices in search.space.items():
            # As in a trial, a path may start with `config.`, and the command line may have set it.
            if isinstance(choices, Range):
                self._space |= dict.fromkeys(fields_of({field: 0}, pinned), choices)
            else:
                self._space |= fields_of({field: values_of(field, choices)}, pinned)
        if not self._space:
            raise UserError("The search has no field left to vary.")
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def extremes(self) -> list[Trial]:
        """Trials that stand for the space: each end of each range, and each choice."""
        ends = {k: x[:2] if isinstance(x, Range) else x for k, x in self._space.items()}
        first = {field: values[0] for field, values in ends.items()}
        every = [first, *(first | {k: x} for k, values in ends.items() for x in values[1:])]
        return [Trial(folder_name(fields, [*fields]), fields) for fields in every]

    def _distributions(self) -> dict[str, optuna.distributions.BaseDistribution]:
        def one(choices: Any) -> optuna.distributions.BaseDistribution:
            if not isinstance(choices, Range):  # By their places: a choice may be a dictionary.
                return optuna.distributions.CategoricalDistribution(range(len(choices)))
            kinds: Any = optuna.distributions
            kind = kinds.IntDistribution if choices.is_whole else kinds.FloatDistribution
            return kind(choices.low, choices.high, log=choices.log)

        return {field: one(choices) for field, choices in self._space.items()}

    def _params(self, fields: Fields) -> dict[str, Any] | None:
        """None: it was drawn before the space was changed, and lies outside it."""
        if fields.keys() != self._space.keys():
            return None
        params = {}
        for field, choices in self._space.items():
            value = fields[field]
            if isinstance(choices, Range) and choices.holds(value):
                params[field] = value
            elif not isinstance(choices, Range) and value in choices:
                params[field] = choices.index(value)
            else:
                return None
        return params

    def holds(self, trial: Trial) -> bool:
        return self._params(trial.fields) is not None

    def _study(self, past: Sequence[Outcome], number: int = 0) -> optuna.Study:
        seed = int(np.random.default_rng([self.search.seed, number]).integers(2**32))
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=self.search.startup, seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=self.search.startup),
        )
        for outcome in past:
            if outcome.status != "unfinished" and (params := self._params(outcome.trial.fields)):
                # One that diverged scores 0, so that the search keeps away from it.
                told = optuna.trial.create_trial(
                    state=_State.PRUNED if outcome.status == "pruned" else _State.COMPLETE,
                    value=outcome.score,
                    params=params,
                    distributions=self._distributions(),
                    intermediate_values=outcome.history,
                )
                study.add_trial(told)
        return study

    def draw(self, number: int, past: Sequence[Outcome]) -> Trial:
        params = self._study(past, number).ask(self._distributions()).params
        fields = {
            field: x.rounded(params[field]) if isinstance(x, Range) else x[params[field]]
            for field, x in self._space.items()
        }
        return Trial(f"{number:03}-{folder_name(fields, [*fields])}", fields)

    def is_hopeless(self, history: History, past: Sequence[Outcome]) -> bool:
        if not (self.search.prune and history):
            return False
        trial = self._study(past).ask()
        for step, score in history.items():
            trial.report(score, step)
        return trial.should_prune()
