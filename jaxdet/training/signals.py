"""SIGTERM and Ctrl-C, put off until the run is at a place where it can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jaxdet.errors import Interrupted


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Interrupted` once a signal has come.

    A second Ctrl-C does not wait. A second SIGTERM does, since launchers send it more than once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise Interrupted(received[0])

    before = {
        int(number): signal.signal(number, note)
        for number in (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()  # No other may set a handler.
        and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        own = before[received[0]] if received else None
        if callable(own) and own is not signal.default_int_handler:
            own(received[0], None)  # The program's, such as one that queues the job again.
