"""The error that a user can mend, and the phrases that its messages share."""

import contextlib
import difflib
import logging
import signal
import traceback
from collections.abc import Iterable, Iterator, Sequence


class UserError(ValueError):
    """A wrong path, field, value or file. The command line prints it without a traceback."""


class DivergedError(UserError):
    """A loss or a gradient is not finite. A sweep records it, and goes on."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, once the run has come to a place where it can stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextlib.contextmanager
def blaming(title: str) -> Iterator[None]:
    """Whatever goes wrong within, in a user's code as a rule, becomes a message with its place."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{title}: {type(error).__name__}: {error}\nThat was raised in {place.filename}, "
            f"line {place.lineno}."
        ) from error


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """For a rehearsal, whose remarks the real thing will make."""
    log = logging.getLogger("jaxdet")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8. They become escapes."""
    return name.encode(errors="backslashreplace").decode()


def first_few(names: Sequence[str], limit: int = 5) -> str:
    """`a, b, c and 7 more`."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, if none is near, all of them."""
    choices = list(choices)
    if near := difflib.get_close_matches(wrong, choices, n=1, cutoff=0.75):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {first_few(choices, 20)}."
