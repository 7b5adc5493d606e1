"""Times the default SSD's steps on a dataset with and without one image of 10,000 boxes.

    python -m experiments.benchmarks.crowded_image

The two datasets take turns. Then the crowded one is scored: by the model, and on its own boxes.
"""

import resource
import tempfile
import time
from pathlib import Path

import cv2
import jax
import numpy as np

import jaxdet
from jaxdet import detectors, evaluation
from jaxdet.data import loader
from jaxdet.runtime import tune_process
from jaxdet.training import start
from jaxdet.training.step import make_step

IMAGES, STEPS, WARM_UP = 64, 56, 8


def generate(root: Path) -> None:
    """Dots on a grid of 100 by 100: all of them in the first image, and a dozen in the others."""
    rng, rows = np.random.default_rng(0), ["filename,class,xmin,ymin,xmax,ymax"]
    for number in range(IMAGES):
        image = np.zeros((1000, 1000), np.uint8)
        for cell in rng.choice(10_000, 12 if number else 10_000, replace=False):
            x, y = 10 * (cell % 100), 10 * (cell // 100)
            image[y : y + 8, x : x + 8] = 255
            rows.append(f"{number}.png,dot,{x},{y},{x + 8},{y + 8}")
        cv2.imwrite(str(root / f"{number}.png"), image)
    (root / "train.csv").write_text("\n".join(rows))


def main() -> None:
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        crowded = jaxdet.open_dataset(scratch)
        config = start.resolve(jaxdet.load_config("ssd"), crowded, {"train": crowded})
        detector = detectors.build(config, 1)
        state = start.placed(config, start.initial_variables(config, detector))
        train_step, seconds = make_step(config, detector), dict[str, list[float]]()
        streams = {
            "without it": loader.train_batches(crowded.take(range(1, IMAGES)), config),
            "with it": loader.train_batches(crowded, config),
        }
        for step in range(STEPS):
            for name, batches in streams.items():
                batch, begin = batches[step], time.perf_counter()
                state, _ = jax.block_until_ready(train_step(state, batch))
                if step >= WARM_UP:
                    kind = f"{name} | {batch.truth.valid.shape[1]:,}"
                    seconds.setdefault(kind, []).append(time.perf_counter() - begin)
        jaxdet.Model(config, state.average or state.variables).evaluate(crowded)

    print("| The dataset | Rows in the batch | Step |\n| --- | --- | --- |")
    for kind, times in sorted(seconds.items(), key=lambda item: np.median(item[1])):
        print(f"| {kind} | {1000 * np.median(times):,.0f} ms |")
    truth = crowded.truth(0)
    perfect = truth.replace(scores=np.ones(len(truth.labels)))
    print(
        f"\nAP of {len(truth.labels):,} perfect detections:",
        evaluation.score([truth], [perfect], ["dot"])["AP"],
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
