"""Tables in the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import rich.box
import rich.console
import rich.table
from ml_collections import ConfigDict

from jaxdet import evaluation
from jaxdet.config import protocols_of
from jaxdet.data.tiles import Tiling
from jaxdet.evaluation import coco, masks
from jaxdet.inference import Model


def plain_console() -> rich.console.Console:
    """Names are the user's text, never markup. Lines are left whole, to be copied."""
    width = None if sys.stdout.isatty() else 1000  # A pipe has no edge to fold a cell at.
    return rich.console.Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, width=width
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], title: str = "") -> None:
    console = plain_console()
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for place, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if place else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console.print()
    if title:
        console.print(title, style="bold")
    console.print(grid, soft_wrap=False)


def print_model_scores(
    scores: Mapping[str, float], model: Model, title: str, objects: int = 0
) -> None:
    """`objects` is the most in one scored image, where the model did not train with them."""
    settings, tile = model.config.eval, Tiling.of(model.config).size
    per = f"tile of {tile[1]}x{tile[0]} pixels" if tile else "image"
    notes = [f"NMS keeps at most {model.max_detections(objects)} detections per {per}"]
    views = ["the image and its mirror"] if settings.flip else []
    if settings.scales:
        views.append(f"sizes times {', '.join(f'{x:g}' for x in settings.scales)}")
    if views:
        notes.append(f"Detections are averaged over {', at '.join(views)}")
    print_scores(scores, model.config, model.class_names, title, notes)


def print_scores(
    scores: Mapping[str, float],
    config: ConfigDict,
    class_names: Sequence[str],
    title: str,
    notes: Sequence[str] = (),
) -> None:
    """Each protocol in words, then its figures. A dash is one that is undefined."""
    console, settings, limit = plain_console(), config.eval, coco.limit_of(scores)
    protocols = protocols_of(config)

    def table(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> None:
        cells = (
            [label, *(f"{scores[key]:.3f}" if key in scores else "-" for key in keys)]
            for label, keys in rows
        )
        print_table(["", *headings], cells)

    console.print(title, style="bold")
    columns = []  # Those of the table of classes.
    for name in protocols:
        protocol = evaluation.protocol(name, settings.voc_iou, limit)
        console.print(protocol.description)
        if name != "proposals":
            columns += ["AP", "AP50"] if name == "coco" else [protocol.headline]
    for note in notes:
        console.print(note)
    prefixes = {"": ""} if "coco" in protocols else {}  # Of COCO's keys, by a row's label.
    if any(key.startswith(masks.PREFIX) for key in scores):
        prefixes["mask "] = masks.PREFIX
        columns += ["mask/AP", "mask/AP50"]
    if prefixes:
        for label, keys in zip(("precision", "recall   "), coco.figures(limit), strict=True):
            rows = [(kind + label, [p + key for key in keys]) for kind, p in prefixes.items()]
            table(keys, rows)
    if "proposals" in protocols:
        counts = [str(count) for count in coco.PROPOSAL_COUNTS]
        average = [f"proposals/AR{count}" for count in counts]
        at_half = [f"proposals/R50@{count}" for count in counts]
        table(counts, [("AR", average), ("R50", at_half)])
    if columns:
        per_class = [(name, [f"{column}/{name}" for column in columns]) for name in class_names]
        table(columns, [*per_class, ("(all)", columns)])
