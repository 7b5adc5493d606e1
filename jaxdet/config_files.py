"""Configs from files and built-in names, and overrides of their fields."""

import ast
import contextlib
import inspect
import itertools
import os
import runpy
import textwrap
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdet.config import as_plain, complete
from jaxdet.errors import UserError, suggest
from jaxdet.user_code import allow_imports_from

Overrides = Mapping[str, Any]

files_run: set[Path] = set()  # Unlike modules, they leave no other trace for a run's record.


def builtin_configs() -> dict[str, Path]:
    """A wheel carries `configs/` inside the package; in a checkout it lies beside it."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def file_and_variant(name: str | os.PathLike[str]) -> tuple[str, str]:
    file, variant = os.fspath(name), ""
    if ":" in Path(file).name and not Path(file).is_file():
        file, _, variant = file.rpartition(":")
    return file, variant


def load_config(name: str | os.PathLike[str], overrides: Overrides | None = None) -> ConfigDict:
    """A config from `FILE.py` or a built-in name, with an optional `:VARIANT`."""
    path, variant = _find(name)
    if path.suffix != ".py":
        raise UserError(
            f"--config: {path} is not a .cfg, a .config, or a Python file with get_config()."
        )
    with _running(path) as defined:
        get_config = defined.get("get_config")
        if get_config is None:
            raise UserError("it defines no get_config().")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError("it has no variants.")
        config = get_config(variant) if variant else get_config()
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{path}: get_config() must return the config.")
    return override(config, overrides or {})


def load_sweep(name: ConfigDict | str | os.PathLike[str], most: int) -> Any:
    """What a config file's `sweep()` gives: a search, or up to `most` trials."""
    path, variant = _find(name) if isinstance(name, str | os.PathLike) else (None, "")
    if path is None or path.suffix != ".py":
        raise UserError(
            "Only a config in Python has a sweep(). Write one whose get_config() returns "
            "jaxdet.load_config(FILE), or give jaxdet.sweep its trials."
        )
    with _running(path) as defined:
        if (sweep := defined.get("sweep")) is None:
            raise UserError(
                "it defines no sweep(). Add one, such as:\n"
                '  def sweep(): return jaxdet.sweeps.product({"seed": range(3)})'
            )
        space = sweep(variant) if variant and inspect.signature(sweep).parameters else sweep()
        if space is None or isinstance(space, Mapping):
            raise UserError(
                "sweep() must yield a dictionary for each trial, or return a list of them."
            )
        return list(itertools.islice(space, most)) if isinstance(space, Iterable) else space


def _find(name: str | os.PathLike[str]) -> tuple[Path, str]:
    file, variant = file_and_variant(name)
    path = builtin_configs().get(file, Path(file).expanduser())
    if not path.is_file():
        raise UserError(
            f"--config: there is no file {file}, nor a built-in config of that name. "
            f"{suggest(path.stem, builtin_configs())}"
        )
    return path, variant


@contextlib.contextmanager
def _running(path: Path) -> Iterator[dict[str, Any]]:
    """What a file defines. It is the user's, so whatever it raises is theirs to mend."""
    if path not in builtin_configs().values():
        allow_imports_from(os.getcwd(), str(path.absolute().parent))
    files_run.add(path.absolute())
    try:
        yield runpy.run_path(str(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"{path}{line}: {type(error).__name__}: {error}") from error


def override(config: ConfigDict | Mapping[str, Any], overrides: Overrides) -> ConfigDict:
    """A complete config with some fields replaced. Text is read as on the command line.

    Naming another part, as in `model.neck=fpn`, starts from that part's own defaults. Overrides
    apply from the outside in, so their order does not matter.
    """
    fields = as_plain(complete(config))
    for path in sorted(overrides, key=lambda path: path.removesuffix(".name").count(".")):
        keys, value = path.split("."), overrides[path]
        if len(keys) > 2 and keys[-1] == "name":
            keys.pop()
        fields = as_plain(complete(_replace(fields, keys, value, "config")))
    return complete(fields)


def _replace(old: Any, keys: list[str], value: Any, place: str) -> Any:
    """A copy of `old` with the value at that path. `place` is the path to `old`, for messages."""
    if not keys:
        value = _parse(value, like=old) if isinstance(value, str) else value
        if isinstance(value, bool) and type(old) in (int, float):
            raise UserError(f"{place} needs a number.")
        is_same_part = isinstance(old, dict) and old.get("name", old) == value
        return old if is_same_part else value
    key, *rest = keys
    if isinstance(old, dict):
        if key not in old:
            raise UserError(f"{place}: there is no field '{key}'. {suggest(key, old)}")
        return old | {key: _replace(old[key], rest, value, f"{place}.{key}")}
    is_index = isinstance(old, tuple) and key.removeprefix("-").isdecimal()
    if not (is_index and -len(old) <= int(key) < len(old)):
        shown = textwrap.shorten(repr(old), 200)
        raise UserError(f"{place}: there is no field '{key}'. It is {shown}.")
    items = list(old)
    items[int(key)] = _replace(old[int(key)], rest, value, f"{place}.{key}")
    return tuple(items)


def _parse(text: str, like: Any) -> Any:
    """A Python literal or, failing that, the text itself. A tuple may go without brackets."""
    if isinstance(like, str):
        return text
    if isinstance(like, tuple) and not text.lstrip().startswith(("(", "[", "{")):
        items = [item.strip() for item in text.split(",") if item.strip()]
        first = like[0] if like else ""
        is_pair = isinstance(first, tuple) and "=" in text  # As in `a=b,c=d`.
        return tuple(_parse(item, "" if is_pair else first) for item in items)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
