"""A folder of results that never replaces a user's own file."""

import os
from pathlib import Path

from jaxdet.errors import UserError


class Output:
    """A folder in which only the files that were written here before may be replaced."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output: {folder} is a file. Give a folder.")
        self._folder, self._ledger = folder, folder / ".written"
        names = self._ledger.read_bytes().split(b"\0")[:-1] if self._ledger.exists() else []
        self.written = {(folder / os.fsdecode(name)).resolve() for name in names}

    def check(self, names: list[str], inputs: list[Path]) -> None:
        read = {path.resolve() for path in inputs}
        for path in (self._folder / name for name in names):
            if path.exists() and (path.resolve() in read or path.resolve() not in self.written):
                raise UserError(f"--output: a result would replace {path}. Choose another folder.")

    def claim(self, name: str) -> Path:
        """Where to write it."""
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.resolve() not in self.written:
            with self._ledger.open("ab") as ledger:
                ledger.write(os.fsencode(name) + b"\0")
        return path

    def write(self, name: str, content: bytes) -> None:
        self.claim(name).write_bytes(content)
