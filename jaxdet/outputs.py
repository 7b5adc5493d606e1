"""A folder of results that never replaces a user's own file."""

import functools
import hashlib
import os
from pathlib import Path

from jaxdet.errors import UserError


class Output:
    """A folder in which only the files that were written here before may be replaced."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output: {folder} is a file. Give a folder.")
        self._folder, self._ledger = folder, folder / ".written"

    @functools.cached_property
    def written(self) -> dict[Path, str]:
        """With the digest of each that people may edit. In the ledger, that is `NAME//DIGEST`."""
        entries = self._ledger.read_bytes().split(b"\0")[:-1] if self._ledger.exists() else []
        parts = (os.fsdecode(entry).partition("//") for entry in entries)
        return {(self._folder / name).resolve(): digest for name, _, digest in parts}

    def check(self, names: list[str], inputs: list[Path]) -> None:
        read = {path.resolve() for path in inputs}
        for path in filter(Path.exists, (self._folder / name for name in names)):
            digest = self.written.get(path.resolve())
            if digest is None or path.resolve() in read:
                raise UserError(f"--output: a result would replace {path}. Choose another folder.")
            if digest and digest != _digest(path.read_bytes()):
                raise UserError(f"--output: {path} has been edited. Choose another folder.")

    def claim(self, name: str, digest: str = "") -> Path:
        """Where to write it."""
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.written.get(path.resolve()) != digest:
            with self._ledger.open("ab") as ledger:
                ledger.write(os.fsencode(f"{name}//{digest}" if digest else name) + b"\0")
        return path

    def write(self, name: str, content: bytes, *, editable: bool = False) -> None:
        """Once one that is `editable` has been edited, it is the user's own."""
        self.claim(name, _digest(content) if editable else "").write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
