"""Importing the code outside jaxdet that a config names, and refusing it where it is untrusted."""

import contextlib
import contextvars
import os
import pkgutil
import sys
from collections.abc import Container, Iterator
from typing import Any

from jaxdet.errors import UserError

_watch = contextvars.ContextVar[tuple[set[str], Container[str] | None]]("watch")


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


@contextlib.contextmanager
def watch_imports(allowed: Container[str] | None = None) -> Iterator[set[str]]:
    """Collect the import paths that configs name. With `allowed`, refuse all others unimported."""
    seen: set[str] = set()
    token = _watch.set((seen, allowed))
    try:
        yield seen
    finally:
        _watch.reset(token)


def allow_imports_from(*folders: str) -> None:
    """For when the user's own code is about to run, and no sooner.

    Libraries try to import modules that they can do without, and the working directory may be
    someone else's workdir.
    """
    sys.path += [folder for folder in folders if folder not in sys.path]


def import_named(name: str) -> Any:
    """The module or object at an import path."""
    seen, allowed = _watch.get((set(), None))
    if allowed is not None and name not in allowed:
        raise UserError(
            f"'{name}' is code outside jaxdet.\nIf you trust this model, add --trust_code "
            "(trust_code=True), or give the run's --config again."
        )
    seen.add(name)
    allow_imports_from(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import '{name}': {error}") from error
