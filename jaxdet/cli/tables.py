"""Tables in the terminal."""

from collections.abc import Iterable, Mapping, Sequence

import rich.box
import rich.console
import rich.table

from jaxdet import evaluation
from jaxdet.data.tiles import tile_size
from jaxdet.evaluation import coco, masks
from jaxdet.inference import Model


def plain_console() -> rich.console.Console:
    """Names are the user's text, never markup. Lines are left whole, to be copied."""
    return rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_table(
    console: rich.console.Console, headings: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for place, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if place else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console.print()
    console.print(grid, soft_wrap=False)


def print_scores(scores: Mapping[str, float], model: Model, title: str, objects: int = 0) -> None:
    """Each protocol in words, then its figures. A dash is one that is undefined.

    `objects` is the most in one of the scored images, where the model did not train with them.
    """
    console, settings, limit = plain_console(), model.config.eval, coco.limit_of(scores)

    def table(headings: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
        cells = (
            [label, *(f"{scores[key]:.3f}" if key in scores else "-" for key in keys)]
            for label, keys in rows.items()
        )
        print_table(console, ["", *headings], cells)

    console.print(title, style="bold")
    columns = []
    for name in model.protocols:
        protocol = evaluation.protocol(name, settings.voc_iou, limit)
        console.print(protocol.description)
        columns += {"coco": ["AP", "AP50"], "proposals": []}.get(name, [protocol.headline])
    tile = tile_size(model.config.data)
    per = f"tile of {tile} pixels" if tile else "image"
    console.print(f"NMS keeps at most {model.max_detections(objects)} detections per {per}")
    kinds = {"": ""} if "coco" in model.protocols else {}  # The prefix of keys, by a row's label.
    if any(key.startswith(masks.PREFIX) for key in scores):
        kinds["mask "] = masks.PREFIX
        columns += ["mask/AP", "mask/AP50"]
    if kinds:
        for label, keys in zip(("precision", "recall   "), coco.figures(limit), strict=True):
            table(keys, {kind + label: [p + key for key in keys] for kind, p in kinds.items()})
    if "proposals" in model.protocols:
        counts = [str(count) for count in coco.PROPOSAL_COUNTS]
        rows = {"AR": "AR", "R50": "R50@"}.items()
        table(counts, {row: [f"proposals/{key}{n}" for n in counts] for row, key in rows})
    if columns:
        per_class = {name: [f"{column}/{name}" for column in columns] for name in model.class_names}
        table(columns, per_class | {"(all)": columns})
