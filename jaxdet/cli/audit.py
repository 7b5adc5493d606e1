"""The findings of `check`, in the terminal."""

import collections
import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxdet.checking import ConfigAudit, DataAudit
from jaxdet.checking.anchors import Fit, Report
from jaxdet.checking.layers import Clusters
from jaxdet.cli.tables import plain_console, print_table
from jaxdet.data.audit import TINY
from jaxdet.data.dataset import Dataset
from jaxdet.data.tiles import tile_size
from jaxdet.detectors.yolo.network import Described
from jaxdet.interop.tfod.project import Project
from jaxdet.nets.darknet import shape_text


def print_account(project: Project) -> None:
    console, by_reason = plain_console(), collections.defaultdict(list)
    for entry in project.account:
        line = f"{entry.field}: {entry.value}" if entry.value else entry.field
        by_reason[entry.reason].append(line)
    applied = by_reason.pop("", [])
    console.print(f"{project.path}\n\nApplied: {len(applied)}", style="bold")
    console.out("\n".join(f"  {line}" for line in applied))
    console.print(f"\nWith no effect: {len(project.account) - len(applied)}", style="bold")
    for reason, lines in by_reason.items():
        console.out("\n".join([f"  Since {reason}:", *(f"    {line}" for line in lines)]))
    if project.absent:
        console.print("\nNot at hand, and needed for training:", style="bold")
        console.out("\n".join(f"  {message}" for _, message in project.absent))
    console.print()


def print_network(config: ConfigDict, parameters: int) -> None:
    plain_console().print(
        f"The config can run: {config.model.name} on {config.model.backbone.name}, with "
        f"{parameters:,} parameters for {config.init.classes} classes.\n"
        "To audit a dataset too, give --config.data.path."
    )


def print_data(audit: DataAudit) -> None:
    console, datasets = plain_console(), audit.datasets
    console.print(f"Dataset: {audit.splits.source.about}", style="bold")
    rows = [{"Split": name} | _figures_of(dataset) for name, dataset in datasets.items()]
    print_table([*rows[0]], ([*row.values()] for row in rows))

    counted = [dataset.class_counts() for dataset in datasets.values()]
    by_class = (
        [name, *(f"{images[label]:,} / {boxes[label]:,}" for images, boxes in counted)]
        for label, name in enumerate(audit.splits.class_names)
    )
    print_table(["Class: images / boxes", *datasets], by_class)

    for where, oddities in audit.oddities.items():
        for kind, files in oddities.items():
            console.print(f"\n{where}: {kind}: {len(files)}", style="bold")
            tally = collections.Counter(files).items()
            console.out("\n".join(f"  {file} ({n})" if n > 1 else f"  {file}" for file, n in tally))
    if not any(audit.oddities.values()):
        console.print("\nNo oddities, and no image in two splits.")


def _figures_of(dataset: Dataset) -> dict[str, str]:
    """By their headings."""
    counts, (height, width) = dataset.box_counts(), np.median(dataset.sizes, 0)
    return {
        "Images": f"{len(dataset):,}",
        "Boxes": f"{counts.sum():,}",
        "Of them\nignored": f"{dataset.ignored.sum():,}",
        "Empty\nimages": f"{(counts == 0).sum():,}",
        "Most in\nan image": f"{counts.max():,}",
        "Median\nsize": f"{width:.0f}x{height:.0f}",
    }


def print_setup(audit: ConfigAudit) -> None:
    console, data, train = plain_console(), audit.config.data, audit.config.train
    tiles = f", in tiles of {tile_size(data)} pixels" if tile_size(data) else ""
    console.print(
        f"\nTraining: {len(audit.training):,} images{tiles}, at {data.size[1]}x{data.size[0]}; "
        f"{train.steps:,} steps of {train.batch_size}; scored on {', '.join(data.eval_splits)}",
        style="bold",
    )
    sides = audit.boxes[:, 2:] - audit.boxes[:, :2]
    rows = [
        [name, *(f"{value:.1f}" for value in np.quantile(values, [0, 0.05, 0.5, 0.95, 1]))]
        for name, values in zip(("Width", "Height"), sides.T, strict=True)
    ]
    print_table(["Box sizes after resizing", "Least", "5%", "Median", "95%", "Most"], rows)
    console.print(f"\nBoxes under {TINY} pixels across: {(sides.min(1) < TINY).mean():.1%}")
    for remark in audit.remarks:
        console.print(remark)
    if audit.anchors:
        _print_anchors(audit.anchors)
    if audit.layers:
        print_layers(audit.config, audit.layers)
    if audit.clusters:
        _print_clusters(audit.clusters)


def print_layers(config: ConfigDict, layers: list[Described]) -> None:
    """Sizes are width, height and channels, as in Darknet's own table."""
    rows, sizes = [], [sum(map(math.prod, layer.arrays.values())) for layer in layers]
    for index, (section, layer) in enumerate(zip(config.model.layers, layers, strict=True)):
        window = ""
        if "size" in section:
            size = section["size"] or section.get("stride")
            window = f"{size}x{size}/{section.get('stride')}"
        sources = section.get("layers") or ([section["source"]] if "source" in section else [])
        window += ",".join(str(index + source if source < 0 else source) for source in sources)
        weights = (f"{sizes[index]:,}", f"{layer.flops / 1e6:,.1f}") if layer.arrays else ("", "")
        rows.append([f"{index:3} {section['name']}", window, shape_text(layer.output), *weights])
    print_table(["Layer", "Window, or from", "Output", "Weights", "MFLOPs"], rows)
    flops = sum(layer.flops for layer in layers) / 1e9
    print(f"\nOn {shape_text(layers[0].input)}: {sum(sizes):,} weights, {flops:.3f} GFLOPs")


def _print_clusters(clusters: Clusters) -> None:
    rows = ([n, f"{(x < 0.5).mean():.1%}", f"{x.mean():.2f}"] for n, x in clusters.ious.items())
    print_table(["Anchors", "Boxes with no shape\nat IoU 0.5", "Mean\nbest IoU"], rows)
    print(f"\nFor k-means: {_flags(clusters.overrides)}")


def _flags(overrides: Mapping[str, Any], section: str = "") -> str:
    flags = (f"--config.{section}{key}={value}" for key, value in overrides.items())
    return shlex.join(flag.replace(" ", "") for flag in flags)


def _print_anchors(report: Report) -> None:
    def row(name: str, fit: Fit) -> list[str]:
        missed = fit.missed(report.threshold)
        return [name, f"{fit.anchors:,}", f"{missed:.1%}", f"{fit.ious.mean():.2f}"]

    console, better = plain_console(), report.suggestions
    headings = (
        "Anchors",
        "Count",
        f"Boxes with no anchor\nat IoU {report.threshold:g}",
        "Mean\nbest IoU",
    )
    print_table(headings, [row(*pair) for pair in {"now": report.now, **better}.items()])
    console.print(f"\nBoxes that the matcher leaves with no anchor at all: {report.unmatched:.1%}")
    for name, fit in better.items():
        console.print(f"For {name}: {_flags(fit.changes, 'model.anchors.')}")
    if not better:
        console.print("No clearly better anchors were found.")
