"""An estimate of scaling to many GPUs, from the step as XLA compiles it for eight CPU devices.

python -m experiments.benchmarks.scaling
"""

import argparse
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

import jaxdet
from experiments.benchmarks.inputs import scenes
from experiments.benchmarks.ours.models import batch_of
from jaxdet import detectors
from jaxdet.training.step import abstract_state, make_step

DEVICES = 8
# The config, its fields, the images on a device, and the seconds that one H100 took for them.
MODELS: dict[str, tuple[str, dict[str, Any], int, float]] = {
    "MobileNetV2 SSD": ("ssd:ssdlite", {"data.size": 320}, 32, 0.0253),
    "Faster R-CNN": ("faster_rcnn:torchvision", {"data.size": (800, 1056)}, 2, 0.0213),
}
# Assumed, not measured: by the number of GPUs, a ring's bytes a second and a collective's delay.
LINKS = {8: (200e9, 20e-6), 256: (40e9, 100e-6)}

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]  # Of its results.
    size: int  # In bytes.


def collectives(hlo: str) -> Iterator[Collective]:
    """Those in the text of a compiled program."""
    for results, kind in _COLLECTIVE.findall(hlo):
        arrays = re.findall(r"[a-z](\d*)\[([\d,]*)\]", results)
        shapes = [tuple(map(int, filter(None, sides.split(",")))) for _, sides in arrays]
        sizes = (
            int(bits or 8) // 8 * math.prod(s) for (bits, _), s in zip(arrays, shapes, strict=True)
        )
        yield Collective(kind, shapes, sum(sizes))


def lowered(name: str, fields: dict[str, Any], images: int) -> Any:
    """With the plain convolutions that a GPU runs, so that the FLOPs are its own."""
    given = {"train.batch_size": DEVICES * images, "train.steps": 1000, "model.style.tuned": False}
    config = jaxdet.load_config(name, given | fields)
    detector = detectors.build(config, 20)
    batch = batch_of(scenes(DEVICES * images, config.data.size, 20))
    return make_step(config, detector).lower(abstract_state(config, detector), batch)


def seconds(found: list[Collective], gpus: int) -> float:
    """On a ring, and with nothing hidden behind computation. An all-reduce goes round twice."""
    rate, delay = LINKS[gpus]
    moved = sum(one.size * (2 if one.kind == "all-reduce" else 1) for one in found)
    return moved * (gpus - 1) / gpus / rate + len(found) * delay


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    titles = ["GFLOP a device", "At TFLOP/s", "Collectives", "Reduced, MB", "Gathered, MB"]
    titles += [f"{gpus} GPUs" for gpus in LINKS]
    print(f"| Step | {' | '.join(titles)} |\n{'| --- ' * (1 + len(titles))}|")
    cases = [("MobileNetV2 SSD", {}), ("MobileNetV2 SSD", {"train.norm_splits": DEVICES})]
    cases += [("Faster R-CNN", {}), ("Faster R-CNN", {"train.fsdp": True})]
    for title, more in cases:
        name, fields, images, alone = MODELS[title]
        step = lowered(name, fields | more, images)
        flops = step.cost_analysis()["flops"] / DEVICES  # Before a CPU's rewrites add to them.
        found = [*collectives(step.compile().as_text())]
        moved = [sum(c.size for c in found if c.kind == k) for k in ("all-reduce", "all-gather")]
        cells = [
            ", ".join([title, *(f"`{field}`" for field in more)]),
            *(f"{flops / 1e9:.0f}", f"{flops / alone / 1e12:.1f}", str(len(found))),
            *(f"{size / 1e6:.1f}" for size in moved),
            *(f"{gpus * alone / (alone + seconds(found, gpus)):.1f}x" for gpus in LINKS),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
