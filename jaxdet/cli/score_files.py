"""The files of `eval --json` and `--results`, which replace only an earlier file of their kind."""

import json
import re
from argparse import Namespace
from pathlib import Path

from jaxdet import hosts
from jaxdet.cli.inputs import paths
from jaxdet.data.files import opening
from jaxdet.data.formats import coco_json
from jaxdet.data.writers.coco_results import ResultsWriter
from jaxdet.errors import UserError
from jaxdet.training.workdir import Workdir

# How a file starts that each flag may replace. An empty one will do.
_EARLIER = {
    "json": re.compile(r'\s*(\Z|{\s*(}|"[^"]*A[PR]\w*":))'),
    "results": re.compile(r'\s*(\Z|\[\s*(]|{.*"score"))', re.DOTALL),
}


def destination(flags: Namespace, name: str) -> Path | None:
    """The file that the flag of that name gives, if any, once it is seen to be safe to write."""
    if not getattr(flags, name):
        return None
    file = Path(getattr(flags, name)).expanduser()
    inputs = paths(*flags.weights or (), flags.names, flags.detections, flags.against)
    if flags.workdir:
        run = Workdir(flags.workdir)
        inputs += [run.config, run.metrics]
    if file.is_dir() or file.resolve() in [path.resolve() for path in inputs]:
        raise UserError(
            f"--{name}: {file} is a folder, or one of the run's own files or inputs. Name another."
        )
    if file.is_file() and coco_json.resembles(file):
        raise UserError(f"--{name}: {file} holds a dataset's annotations. Name another file.")
    if file.is_file() and not _EARLIER[name].match(opening(file)):
        raise UserError(f"--{name}: {file} is not what eval writes there. Name another file.")
    return file


@hosts.main_only
def write_scores(file: Path | None, scores: dict[str, float]) -> None:
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def write_results(file: Path, results: ResultsWriter) -> None:
    """Every process calls this with its own share, and the main one writes them all."""
    others = hosts.on_each(lambda: b"" if hosts.is_main() else results.rows())

    def write() -> None:
        for rows in others:
            results.extend(rows)
        file.parent.mkdir(parents=True, exist_ok=True)
        results.write(file)

    hosts.on_main(write)
