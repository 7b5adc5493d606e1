"""Records tidecv 1.0.1's errors: `python -m tests.golden.tide.record`, with it installed."""

import json
from pathlib import Path

import tidecv

from tests.references import real_data
from tests.samples import flawed_scenes


def costs(truth, found):
    tide = tidecv.TIDE()
    tide.evaluate(truth, found, mode=tide.BOX)
    [errors] = tide.get_main_errors().values()
    return [errors[name] / 100 for name in ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")]


def generated(seed):
    truth, found = tidecv.Data("truth"), tidecv.Data("found")
    for image, (true, ours) in enumerate(zip(*flawed_scenes(seed), strict=True)):
        truth.add_image(image, str(image))
        for (x1, y1, x2, y2), label, crowd in zip(
            true.boxes.tolist(), true.labels, true.ignore, strict=True
        ):
            add = truth.add_ignore_region if crowd else truth.add_ground_truth
            add(image, label, [x1, y1, x2 - x1, y2 - y1])
        for (x1, y1, x2, y2), label, score in zip(
            ours.boxes.tolist(), ours.labels, ours.scores, strict=True
        ):
            found.add_detection(image, label, score, [x1, y1, x2 - x1, y2 - y1])
    truth.classes = {label: str(label) for label in range(4)}
    return costs(truth, found)


if __name__ == "__main__":
    folder = real_data("coco_sample/metric_check")
    truth = tidecv.datasets.COCO(str(folder / "instances_val2014_100.json"))
    found = tidecv.datasets.COCOResult(str(folder / "instances_val2014_fakebbox100_results.json"))
    record = {"metric_check": costs(truth, found), "generated": [*map(generated, range(8))]}
    Path(__file__).with_name("costs.json").write_text(json.dumps(record) + "\n")
