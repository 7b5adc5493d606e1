"""Looks into a run that change nothing in it: histograms, and a trace of the profiler."""

import contextlib
import logging

import jax
from flax.traverse_util import flatten_dict

from jaxdet import devices, hosts
from jaxdet.inference import Model
from jaxdet.structs import Batch
from jaxdet.training.journal import Journal
from jaxdet.training.step import TrainState, make_gradients
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)

_WARM, _TRACED = 5, 10  # Steps.


class Monitor(contextlib.ExitStack):
    """Leaving it ends a trace that is still open."""

    def __init__(self, model: Model, workdir: Workdir, journal: Journal, done: int) -> None:
        super().__init__()
        self._train, self._journal = model.config.train, journal
        self._folder = workdir.tensorboard / "train"
        self._first_traced = min(done + 1 + _WARM, self._train.steps)
        # Apart from the step, so that asking for histograms changes no bit of the training.
        self._gradients = devices.jit(make_gradients(model.config, model.detector))

    def before(self, step: int, state: TrainState, batch: Batch) -> None:
        ends = self._first_traced, self._first_traced + _TRACED
        if self._train.profile and step in ends and hosts.is_main():
            jax.block_until_ready(state)
            if step > self._first_traced:
                self.close()
            else:
                self.callback(log.info, "The profiler's trace is in %s.", self._folder / "plugins")
                self.enter_context(jax.profiler.trace(self._folder, create_perfetto_trace=True))
        if (period := self._train.histograms_every) and step % period == 0:
            batch = jax.device_put(batch, devices.by_image())
            gradients, _ = self._gradients(state.variables, batch, state.step, state.seed)
            trees = devices.on_host({"weights": state.variables["params"], "gradients": gradients})
            arrays = flatten_dict(trees, sep="/")
            self._journal.histograms(step, {k: x for k, x in arrays.items() if x is not None})
