"""The checks that every reader makes of a file before it opens it."""

from pathlib import Path

from jaxdet.data.files import read_text
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError


def existing(file: str | Path, flag: str = "") -> Path:
    """`flag` is the one that named it, for the message."""
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(
            f"{flag}: there is no file {path}." if flag else f"There is no file {path}."
        )
    return path


def config_lines(path: Path, kind: str, max_mebibytes: int) -> list[str]:
    """Weights that are given as a config by mistake are refused unread, by their size."""
    if existing(path, "--config").stat().st_size > max_mebibytes * 2**20:
        raise UserError(f"--config: {path} is over {max_mebibytes} MiB, and so is no {kind}.")
    return read_text(path, ReadOptions()).splitlines()
