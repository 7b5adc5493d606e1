"""Saving in the background, one checkpoint at a time."""

import concurrent.futures
import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Self

from ml_collections import ConfigDict

from jaxdet import hosts
from jaxdet.errors import Interrupted, UserError
from jaxdet.training import checkpoints
from jaxdet.training.checkpoints import Checkpoint
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


class Saver:
    """`step` is that of the latest checkpoint. Leaving it waits for the save that is under way."""

    def __init__(self, workdir: Workdir, train: ConfigDict, step: int) -> None:
        self._workdir, self._train, self._step = workdir, train, step
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._pending = self._thread.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._step = checkpoint.step
        if hosts.is_main():
            self._pending = self._thread.submit(self._write, checkpoint)

    def check(self) -> None:
        """Raise the fault of a save that has failed."""
        hosts.on_main(lambda: self._pending.result() if self._pending.done() else None)

    def wait(self) -> None:
        hosts.on_main(self._pending.result)

    @contextlib.contextmanager
    def on_fault(self, sound: Checkpoint | Callable[[], Checkpoint]) -> Iterator[None]:
        """Around work whose failure leaves the state sound, so that no step need be lost."""
        try:
            yield
        except (Interrupted, UserError):
            if (last := sound() if callable(sound) else sound).step > self._step:
                self.save(last)
            self.wait()
            if self._step:
                log.info("Step %d is saved. The same line again resumes.", self._step)
            raise

    def _write(self, checkpoint: Checkpoint) -> None:
        try:
            checkpoints.write(self._workdir, checkpoint)
        except Exception as error:  # TensorStore reports the system's faults as ValueErrors.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error)
            free = shutil.disk_usage(self._workdir.path).free / 2**20
            latest = checkpoints.latest_step(self._workdir)
            raise UserError(
                f"Cannot save step {checkpoint.step} in {self._workdir.checkpoints}: {cause}.\n"
                f"The disk has {free:,.0f} MiB free. Once that is mended, the same line again goes "
                f"on from step {latest}."
            ) from error
        checkpoints.prune(self._workdir, self._train)
