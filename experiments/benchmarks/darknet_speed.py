"""Times Yolo-Fastest and YOLOv2-tiny beside OpenCV 4's DNN module, from an image to its detections.

    python -m experiments.benchmarks.darknet_speed --peer_python=.venv-peer/bin/python \\
        --yolo_fastest=yolo-fastest-1.1.cfg --image=dog.jpg

Both sides read the same cfg and weights, and must agree before they are timed. They take turns, so
that a busy machine slows both. YOLOv2-tiny's weights are random.
"""

import functools
import tempfile
from pathlib import Path

import cv2
import jax
import numpy as np

import jaxdet
from experiments.benchmarks import models
from experiments.benchmarks.peer import started
from jaxdet import detectors
from jaxdet.interop.darknet.export import darknet_files
from jaxdet.training import start


def random_v2_tiny(folder: Path, photograph: np.ndarray) -> Path:
    """With the photograph's own statistics, and a last layer that is sure of a few boxes."""
    fields = {
        "model.fork": "alexeyab",
        "data.resize": "stretch",
        "model.style": {"norm_momentum": 0},
    }
    config = jaxdet.load_config("yolo:v2_tiny", fields)
    config.data.class_names = tuple(map(str, range(80)))
    detector = detectors.build(config, 80)
    variables, image = start.initial_variables(config, detector), cv2.resize(photograph, (416, 416))
    variables |= jax.jit(lambda v: detector.apply(v, image[None], None, train=True)[1])(variables)
    last = variables["params"]["layers"]["014"]
    last["kernel"] *= np.tile([0.5] * 4 + [2] + [8] * 80, 5)
    last["bias"] -= np.tile([0] * 4 + [3] + [0] * 80, 5)
    for suffix, content in darknet_files(jaxdet.Model(config, variables), "tiny").items():
        (folder / f"tiny{suffix}").write_bytes(content)
    return folder / "tiny.cfg"


def check(ours: list[float], theirs: list[float]) -> None:
    """The best scores, where the image has the network's size. Else the two resize it apart."""
    assert min(len(ours), len(theirs)) >= 3, "NMS had too little to do"
    np.testing.assert_allclose(ours[:3], theirs[:3], atol=0.1)


def best_scores(model: jaxdet.Model, image: np.ndarray) -> list[float]:
    return model.predict([image])[0].scores.tolist()


def main() -> None:
    parser = models.parser(__doc__, rounds=51)
    parser.add_argument("--yolo_fastest", type=Path, required=True, help="beside its .weights")
    parser.add_argument("--image", required=True, help="a photograph")
    flags = parser.parse_args()
    models.share_the_device()
    photograph = cv2.imread(flags.image, cv2.IMREAD_COLOR_RGB)
    assert photograph is not None, "--image cannot be read"
    with tempfile.TemporaryDirectory() as scratch:
        # OpenCV takes a region's `thresh`, which is for training, as the least score.
        cases = {
            "Yolo-Fastest": (flags.yolo_fastest, 0.25),
            "YOLOv2-tiny": (random_v2_tiny(Path(scratch), photograph), 0.6),
        }
        for name, (cfg, threshold) in cases.items():
            weights, least = cfg.with_suffix(".weights"), {"model.nms.score_threshold": threshold}
            model = jaxdet.load(cfg, weights=weights, overrides=least)
            fitted = cv2.resize(photograph, model.config.data.size[::-1])
            images = dict(fitted=fitted, photograph=photograph)
            np.savez(
                case := Path(scratch, "case.npz"), allow_pickle=False, threshold=threshold, **images
            )
            jobs = {job: functools.partial(best_scores, model, x) for job, x in images.items()}
            titles = {job: f"{name}, from {x.shape[1]}x{x.shape[0]}" for job, x in images.items()}
            with started(flags.peer_python, "opencv_darknet.py", case, cfg, weights) as peer:
                models.race(peer, jobs, titles, check, flags.rounds)


if __name__ == "__main__":
    main()
