"""Scores as tables in the terminal."""

from collections.abc import Mapping, Sequence

import rich.box
import rich.console
import rich.table

from jaxdet import evaluation
from jaxdet.evaluation.coco import FIGURES
from jaxdet.inference import Model


def print_scores(scores: Mapping[str, float], model: Model, title: str) -> None:
    """Each protocol in words, then its figures. A dash is one that is undefined."""
    # Class names are the user's text, never markup.
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    settings = model.config.eval

    def table(headings: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
        grid.add_column("", overflow="fold")
        for heading in headings:
            grid.add_column(heading, justify="right")
        for label, keys in rows.items():
            grid.add_row(label, *(f"{scores[key]:.3f}" if key in scores else "-" for key in keys))
        console.print()
        console.print(grid)

    console.print(title, style="bold")
    columns = []
    for name in settings.protocols:
        protocol = evaluation.protocol(name, settings.voc_iou)
        console.print(protocol.description, soft_wrap=True)
        columns += ["AP", "AP50"] if name == "coco" else [f"{protocol.prefix}AP"]
    if "coco" in settings.protocols:
        table(FIGURES[:6], {"precision": FIGURES[:6]})
        table(FIGURES[6:], {"recall   ": FIGURES[6:]})
    per_class = {name: [f"{column}/{name}" for column in columns] for name in model.class_names}
    table(columns, per_class | {"(all)": columns})
