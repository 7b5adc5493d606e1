"""Parses the command line, and turns a user's mistake into a few lines and exit status 2."""

import argparse
import functools
import gc
import importlib
import io
import logging
import signal
import sys
from collections.abc import Sequence

from jaxdet.cli.flags import SHORTHANDS, parsers
from jaxdet.errors import Interrupted, UserError, suggest


def _overrides_apart(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The values of `--config.a.b` by their fields, and the other words."""
    overrides, rest, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
            continue
        field, equals, value = word.removeprefix("--config.").partition("=")
        if not equals:  # `--config.a.b 3`, or a bare `--config.a.b` for True.
            value = words.pop(0) if words and not words[0].startswith("--") else "True"
        overrides[field] = value
    return overrides, rest


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = parsers()
    overrides, rest = _overrides_apart(argv or ["--help"])
    if rest and not rest[0].startswith("-"):
        if rest[0] not in commands:
            raise UserError(f"There is no command '{rest[0]}'. {suggest(rest[0], commands)}")
    elif rest not in (["-h"], ["--help"], ["--version"]):
        rest.insert(0, "train")
    flags = parser.parse_args(rest)
    if getattr(flags, "workdir", None) == "":
        raise UserError("--workdir is empty. Give the run's folder.")
    if not 0 <= (getattr(flags, "threshold", None) or 0) <= 1:
        raise UserError(f"--threshold is {flags.threshold}. Give a score from 0 to 1.")
    given = {field: getattr(flags, flag, None) for flag, field in SHORTHANDS.items()}
    flags.overrides = overrides | {field: x for field, x in given.items() if x is not None}
    return flags


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


@functools.cache
def _quiet_libraries() -> None:
    """Orbax and TFDS remark on their own affairs.

    Orbax also prints a fault that it raises: for each array, and as each finds its loop closed.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: str(lost.exc_value) == "Event loop is closed" or report(lost)


def main(argv: Sequence[str] | None = None) -> int:
    log = logging.getLogger("jaxdet")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    _quiet_libraries()
    gc.set_threshold(200_000)  # Importing and tracing make millions of objects, and free few.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class may have a name that it cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        flags = parse(sys.argv[1:] if argv is None else argv)
        from jaxdet import cluster  # After parsing, so that --help answers at once.
        from jaxdet.cli import together

        command = importlib.import_module(f"jaxdet.cli.commands.{flags.command}")
    except (UserError, KeyboardInterrupt) as error:
        return _reported(error)

    try:
        with together.joined(flags):
            command.run(flags)
    except (UserError, OSError, KeyboardInterrupt) as error:
        return cluster.leave(_reported(error))
    return 0


def _reported(error: BaseException) -> int:
    """Print it, and give the exit status."""
    if isinstance(error, KeyboardInterrupt):
        print("Interrupted.", file=sys.stderr)
        return 128 + (error.number if isinstance(error, Interrupted) else signal.SIGINT)
    print(f"error: {error}", file=sys.stderr)
    return 2
