"""Times the opening of a generated COCO-size file, beside pycocotools.

    python -m experiments.benchmarks.coco_opening

Each opening is a new process. The two sides take turns, and must find the same images and boxes.
The images are links to a few files: opening a large split looks for each, but decodes none.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

BOXES_PER_IMAGE = 860_000 / 118_000

# Each prints the seconds of the call, what it found, and its peak memory in KiB.
PROGRAM = """
import json, re, sys, time
{imports}
start = time.perf_counter()
{call}
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, {found}, int(peak)]))
"""
OURS = PROGRAM.format(
    imports="from jaxdet import open_dataset",
    call="data = open_dataset(sys.argv[1])",
    found="[len(data), len(data.objects), round(data.objects['box'][:, 0].sum())]",
)
THEIRS = PROGRAM.format(
    imports="from pycocotools.coco import COCO",
    call="data = COCO(sys.argv[1] + '/annotations/instances_train2017.json')",
    found="[len(data.imgs), len(data.anns), round(sum(a['bbox'][0] for a in data.anns.values()))]",
)


def generate(root: Path, count: int) -> int:
    """With the fields of COCO 2017, and annotations in no order. Returns the file's size."""
    rng, total = np.random.default_rng(0), round(count * BOXES_PER_IMAGE)
    (folder := root / "train2017").mkdir(parents=True)
    images = []
    for number in range(count):
        name = f"{number:012}.jpg"
        if number % 1000:
            os.link(folder / f"{number - number % 1000:012}.jpg", folder / name)
        else:
            cv2.imwrite(str(folder / name), np.zeros((480, 640, 3), np.uint8))
        address = f"http://images.example.org/train2017/{name}"
        fields = dict(coco_url=address, flickr_url=address, date_captured="2013-11-14 11:18:45")
        images.append(dict(license=1, file_name=name, height=480, width=640, id=number, **fields))
    outlines = [rng.random((rng.integers(5, 48), 2)) for _ in range(997)]
    boxes = np.hstack([rng.uniform(0, 240, (total, 2)), rng.uniform(4, 240, (total, 2))]).round(2)

    (path := root / "annotations/instances_train2017.json").parent.mkdir()
    with path.open("w") as file:
        file.write(f'{{"info": {{}}, "images": {json.dumps(images)}, "annotations": [')
        for row, (box, image) in enumerate(zip(boxes, rng.integers(0, count, total), strict=True)):
            polygon = (box[:2] + box[2:] * outlines[row % 997]).round(2).ravel().tolist()
            annotation = dict(
                segmentation=[polygon],
                area=box[2:].prod() / 2,
                iscrowd=0,
                image_id=int(image),
                bbox=box.tolist(),
                category_id=1 + row % 80,
                id=1 + row,
            )
            file.write("," * bool(row) + json.dumps(annotation, separators=(",", ":")))
        categories = [dict(id=1 + i, name=f"class {i}", supercategory="thing") for i in range(80)]
        file.write(f'], "categories": {json.dumps(categories)}}}')
    return path.stat().st_size


def run(program: str, root: Path, cache: Path) -> tuple[list[float], list[int]]:
    """Seconds in the call and in the whole process, peak MiB; and what it found."""
    command, start = [sys.executable, "-c", program, str(root)], time.perf_counter()
    environment = os.environ | {"JAXDET_CACHE": str(cache)}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    seconds, found, peak = json.loads(result.stdout.splitlines()[-1])
    return [seconds, time.perf_counter() - start, peak / 1024], found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        roots = {count: Path(scratch, str(count)) for count in (118_000, 12_000, 120_000)}
        sizes = {count: generate(root, count) for count, root in roots.items()}
        cache, rounds = Path(scratch, "cache"), []
        for _ in range(flags.rounds):
            shutil.rmtree(cache, ignore_errors=True)
            jobs = [
                (THEIRS, 118_000),
                (OURS, 118_000),
                (OURS, 118_000),
                (OURS, 12_000),
                (OURS, 120_000),
            ]
            figures, found = zip(
                *(run(program, roots[n], cache) for program, n in jobs), strict=True
            )
            assert found[0] == found[1] == found[2], found
            rounds.append(figures)
    theirs, first, _, small, large = medians = np.median(rounds, 0)
    print(f"{found[0][0]:,} images, {found[0][1]:,} boxes, {sizes[118_000] / 1e6:.0f} MB\n")
    print("| Opening | The call | The whole process | Peak memory |\n| --- | --- | --- | --- |")
    titles = "pycocotools", "jaxdet, first", "jaxdet, again", "12,000 images", "120,000 images"
    for title, (call, process, peak) in zip(titles, medians, strict=True):
        print(f"| {title} | {call:.2f} s | {process:.2f} s | {peak:,.0f} MiB |")
    for title, ratios in {
        "pycocotools / first": theirs / first,
        "120,000 / 12,000": large / small,
    }.items():
        print(f"| {title} | {' | '.join(f'{ratio:.1f}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
