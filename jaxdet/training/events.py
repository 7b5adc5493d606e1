"""TensorBoard's event files, written at once and by the caller's own thread.

tensorboardX's writer queues them for another thread. A kill loses what is queued, and a full disk
ends that thread and then blocks the run.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdet.data.formats.record_files import Spool, TFRecordFile, framed
from jaxdet.errors import UserError
from jaxdet.training.durable import append


class Events:
    """The steps after `start`, of the runs in a folder."""

    def __init__(self, folder: Path, start: int) -> None:
        self._folder, self._start = folder, start
        self._name = f"events.out.tfevents.{time.time():.0f}.{start:010}"  # Read in this order.

    def rewind(self, run: str) -> None:
        for path in [*(self._folder / run).glob("events.out.tfevents.*")]:
            _cut(path, self._start)

    def add(
        self, run: str, step: int, kind: str, values: Mapping[str, Any], **options: Any
    ) -> None:
        """`kind` is a function of `tensorboardX.summary`."""
        from tensorboardX import summary  # It imports PyTorch, where that is installed.
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        path, now = self._folder / run / self._name, time.time()
        summaries = (getattr(summary, kind)(tag, x, **options) for tag, x in values.items())
        events = [Event(wall_time=now, step=step, summary=one) for one in summaries]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A TensorBoard that is open has read what was cut off. This makes it forget that.
            restart = dict(step=self._start + 1, session_log=SessionLog(status=SessionLog.START))
            opening = dict(file_version="brain.Event:2"), restart
            events[:0] = (Event(wall_time=now, **fields) for fields in opening)
        append(path, b"".join(framed(event.SerializeToString()) for event in events))


def _cut(path: Path, step: int) -> None:
    """At the first event past a step, or the first that a crash left unfinished."""
    from tensorboardX.proto.event_pb2 import Event

    end = 0
    with contextlib.suppress(UserError):
        for position, data in TFRecordFile(path, Spool()).scan():
            if (event := Event.FromString(data)).step > step:
                break
            end = position + len(framed(data)) if event.HasField("summary") else end
    if end:
        os.truncate(path, end)
    else:
        path.unlink()
