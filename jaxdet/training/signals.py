"""SIGTERM and Ctrl-C, put off until the run is at a place where it can be saved."""

import contextlib
import os
import signal
import threading
from typing import Any, Self

from jaxdet.errors import Interrupted


class Signals:
    """Leaving it puts the program's own handlers back, and calls the one that was passed over."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        own = self._before[self._received[0]] if self._received else None
        if callable(own) and own is not signal.default_int_handler:
            own(self._received[0], None)  # It may queue the job again.

    def defer(self) -> None:
        """Call it once there is something to save."""
        if self._before or threading.current_thread() is not threading.main_thread():
            return  # No other thread may set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._before[number] = signal.signal(number, self._note)

    def check(self) -> None:
        if self._received:
            raise Interrupted(self._received[0])

    def _note(self, number: int, _: object) -> None:
        """A second SIGTERM changes nothing, since launchers send it more than once."""
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
        with contextlib.suppress(OSError):  # Not `print`, which this may have interrupted.
            os.write(2, b"Stopping, once the run is saved.\n")
