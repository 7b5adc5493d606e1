"""`report.html`: one page for a run or a sweep, which holds all that it shows."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdet import api
from jaxdet.analysis import Analysis
from jaxdet.api import PathLike
from jaxdet.config import complete
from jaxdet.config_files import Overrides
from jaxdet.data.dataset import Dataset
from jaxdet.data.formats.tfrecord import shards
from jaxdet.data.opening import TFDS_PREFIX
from jaxdet.errors import UserError
from jaxdet.reports import curves, rivals
from jaxdet.reports.page import render
from jaxdet.sweeps import ranking
from jaxdet.sweeps.folder import SweepFolder
from jaxdet.training.checkpoints import saved_steps
from jaxdet.training.durable import replace_file
from jaxdet.training.eval_data import to_score
from jaxdet.training.workdir import Workdir
from jaxdet.version import __version__
from jaxdet.viz import scores as charts

log = logging.getLogger(__name__)


def report(
    workdir: PathLike,
    *,
    split: str | None = None,
    threshold: float | None = None,
    against: PathLike | None = None,
    checkpoint: int | str = "best",
    overrides: Overrides | None = None,
    config: ConfigDict | PathLike | None = None,
    trust_code: bool = False,
) -> Path:
    """Write the page, and return its path. Of a sweep, the best trial is the one analysed.

    Args:
        split: By default the run's first evaluation split.
        threshold: By default `eval.threshold`.
        against: Another run, or a COCO results file, to compare with. In a sweep, by default,
            the next best setting. The rest are as in `load`.
    """
    folder, trust = SweepFolder(workdir), dict[str, Any](config=config, trust_code=trust_code)
    page: dict[str, Any] = dict(name=folder.path.name, version=__version__)
    run: Workdir | None = Workdir(workdir)
    second = None
    if folder.exists():
        page["sweep"], run, second = _sweep(folder)
    if run:
        fields = run.read_config()
        page |= dict(
            run=run.path.name,
            curves=curves.of(run, fields["data"]["eval_splits"]),
            config=json.dumps(fields, indent=2, ensure_ascii=False),
        )
        is_asked = split or overrides or checkpoint != "best" or against
        if not is_asked and (lack := _lack(run, fields)):
            log.warning("%s", lack)
            page["lack"] = lack
        else:
            model = api.load(run.path, checkpoint=checkpoint, overrides=overrides, **trust)
            split, dataset = to_score(model, split, complete(fields))
            scores, _, found = model.evaluate(dataset)
            analysis = Analysis.of(model.config, dataset, found, threshold)
            page |= dict(model=model, split=split, scores=scores, analysis=analysis)
            if against:
                page |= _comparison(analysis, against, split, dataset, **trust)
            elif second:
                try:  # Two trials are scored the same way.
                    page |= _comparison(
                        analysis, second, split, dataset, overrides=overrides, **trust
                    )
                except UserError as error:
                    log.warning("The two best settings cannot be compared: %s", error)
    replace_file(path := folder.path / "report.html", render(page))
    return path


def _comparison(
    analysis: Analysis, rival: PathLike, split: str, dataset: Dataset, **options: Any
) -> dict[str, Any]:
    """Its part of the page. `options` are those of `load`."""
    other = rivals.analysed(rival, split, dataset, **options)
    return dict(rival=Path(rival).name, difference=analysis.against(other))


def _sweep(folder: SweepFolder) -> tuple[dict[str, Any], Workdir | None, Path | None]:
    """Its part of the page, its best trial, and the next setting's trial of the same seed."""
    settings = ranking.ranked(folder)
    series, metric = ranking.series(settings), ranking.metric_of(folder, settings)
    ended = [o for setting in settings for o in setting.outcomes if o.reason]
    part = dict(
        table=ranking.table(folder, settings),
        charts=[charts.ranking(series, metric), charts.progress(series, metric)],
        endings={outcome.trial.name: outcome.reason for outcome in ended},
    )
    if not (settings and (best := settings[0].best)):
        return part, None, None
    seconds = (o.trial for setting in settings[1:2] for o in setting.scored)
    second = next((t for t in seconds if t.fields.get("seed") == best.fields.get("seed")), None)
    return part, folder.workdir(best), folder.workdir(second).path if second else None


def _lack(run: Workdir, fields: dict[str, Any]) -> str:
    """Why a run can have only its curves and its config."""
    if not saved_steps(run):
        return "The run has no checkpoint, so there is no error analysis."
    path = fields["data"]["path"] or next((file for _, file in fields["data"].get("files", ())), "")
    if not path or path.startswith(TFDS_PREFIX) or os.path.exists(path) or shards(Path(path)):
        return ""
    return f"The data is not at {path}, so there is no error analysis. Give --config.data.path."
