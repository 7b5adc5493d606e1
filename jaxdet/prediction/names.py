"""Names for the files of results."""

import itertools
from collections.abc import Iterable
from pathlib import Path


class Names:
    """Paths in the output folder, of which no two are alike, even where case is ignored."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {str(p).casefold() for name in taken for p in (name, *Path(name).parents)}

    def is_free(self, name: str) -> bool:
        return name.casefold() not in self._taken

    def new(self, stem: str, suffix: str) -> str:
        numbered = (f"{stem}_{count}{suffix}" for count in itertools.count(2))
        name = next(filter(self.is_free, itertools.chain([stem + suffix], numbered)))
        self._taken.add(name.casefold())
        return name
