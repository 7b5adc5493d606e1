"""Every race: its input, the ways in which its peer may run, what must agree, and its target."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.agreement import same_detections, same_numbers, same_terms
from experiments.benchmarks.racing import Entrant, Race, result_of

# What `tune_process` does for jaxdet on a CPU. It speeds PyTorch up too, for more memory.
_KEEPING = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


class Setting(NamedTuple):
    peer_python: str
    scratch: Path
    data: Path  # It holds `darknet/` and `bccd/`.
    is_gpu: bool
    peaks: dict[str, float]  # The precisions to run in, with the device's FLOP/s in each.

    @property
    def keeping(self) -> dict[str, str]:
        return {} if self.is_gpu else _KEEPING


class Architecture(NamedTuple):
    title: str
    size: tuple[int, int]
    classes: int
    batch: int  # In training.
    targets: tuple[float, float]  # For training, and for inference.


ARCHITECTURES = {
    "ssd": Architecture("MobileNetV2 SSD", (320, 320), 20, 8, (1.25, 1.5)),
    "retinanet": Architecture("RetinaNet", (480, 640), 90, 2, (1.0, 1.1)),
    "faster_rcnn": Architecture("Faster R-CNN", (480, 640), 90, 2, (1.0, 1.1)),
    "mask_rcnn": Architecture("Mask R-CNN", (480, 640), 90, 2, (1.0, 1.1)),
}


def ours(job: str, /, **arguments: Any) -> Entrant:
    return Entrant(sys.executable, f"ours.{job}", arguments)


def _peer(setting: Setting, job: str, **arguments: Any) -> Entrant:
    return Entrant(setting.peer_python, f"peers.{job}", arguments, "", setting.keeping)


def _ways(peer: Entrant, ways: dict[str, dict[str, Any]]) -> list[Entrant]:
    """Also the first of them with glibc's allocator as it comes, which takes the least memory."""
    every = [peer._replace(arguments={**peer.arguments, **own}, way=w) for w, own in ways.items()]
    plain = every[0]._replace(way=f"{every[0].way}, plain allocator", environment={})
    return [plain, *every] if peer.environment else every


def _model(name: str, setting: Setting) -> Iterator[Race]:
    title, size, classes, train_batch, (for_training, for_inference) = ARCHITECTURES[name]
    case = dict(name=name, size=size, classes=classes, folder=setting.scratch)
    threshold = result_of(_peer(setting, "models.weights", **case))
    result_of(ours("models.as_safetensors", name=name, folder=setting.scratch))
    ways = {
        "channels-last": dict(channels_last=True, compiled=False),
        "channels-first": dict(channels_last=False, compiled=False),
        "compiled": dict(channels_last=True, compiled=True),
    }
    for dtype, peak in setting.peaks.items():
        # A GPU rounds float32 products too. R-CNN's losses are over random samples.
        is_exact = dtype == "float32" and not setting.is_gpu
        tolerance = 2e-3 if is_exact else 0.05 if dtype == "float32" else 0.2
        losses = functools.partial(same_terms, tolerance=max(tolerance, 0.15 * ("rcnn" in name)))
        twins: dict[str, Any] = {} if is_exact else dict(pixels=8, share=0.5)
        found = functools.partial(same_detections, tolerance=tolerance, **twins)
        jobs: list[tuple[str, str, dict[str, Any], Callable, float]] = [
            ("train", "training", dict(batch=train_batch), losses, for_training),
            ("infer", "inference", dict(batch=8, threshold=threshold), found, for_inference),
            ("infer", "inference", dict(batch=1, threshold=threshold), found, for_inference),
        ]
        has_single = dtype == "float32" and (name == "ssd" or not setting.is_gpu)
        for job, work, own, check, target in jobs if has_single else jobs[:2]:
            arguments = case | own | dict(dtype=dtype)
            counter = ours("models.flops", job=job, **arguments | dict(dtype="float32"))
            yield Race(
                name,
                f"{title}, {work}, batch {own['batch']}" + ", bfloat16" * (dtype == "bfloat16"),
                ours(f"models.{job}", **arguments),
                _ways(_peer(setting, f"models.{job}", **arguments), ways),
                check,
                target if is_exact else None,
                counter if setting.is_gpu else None,
                peak,
            )


def _parts(setting: Setting) -> Iterator[Race]:
    ways = {"eager": dict(compiled=False), "compiled": dict(compiled=True)}
    cases: list[tuple[str, str, int, Callable]] = [
        ("loss", "Assignment and loss", 32, same_numbers),
        ("post_process", "Post-processing", 8, same_detections),
    ]
    for job, title, batch, check in cases:
        yield Race(
            "parts",
            f"{title}, batch {batch}, 8,732 anchors, 90 classes",
            ours(f"models.{job}", batch=batch, classes=90),
            _ways(_peer(setting, f"models.{job}", batch=batch, classes=90), ways),
            functools.partial(check, tolerance=2e-3),
            None if setting.is_gpu else 2.0,
        )


def _darknet(setting: Setting) -> Iterator[Race]:
    image = setting.data / "darknet/data/dog.jpg"
    result_of(ours("darknet.random_v2_tiny", folder=setting.scratch, image=image))
    # OpenCV takes a region's `thresh`, which is for training, as the least score.
    for title, cfg, side, threshold, target in [
        (
            "Yolo-Fastest",
            setting.data / "darknet/yolo-fastest/yolo-fastest-1.1.cfg",
            320,
            0.25,
            1.5,
        ),
        ("YOLOv2-tiny", setting.scratch / "tiny.cfg", 416, 0.6, None),
    ]:
        case = dict(cfg=cfg, image=image, size=(side, side), threshold=threshold)
        yield Race(
            "darknet",
            f"{title}, inference, batch 1",
            ours("darknet.detect", **case),
            [_peer(setting, "darknet.detect", **case)],
            functools.partial(_same_best, tolerance=0.01),
            target,
        )


def _same_best(ours: list[dict], theirs: list[dict], tolerance: float) -> None:
    """OpenCV rounds boxes to pixels before NMS, so the two agree only on the clear detections."""
    best = [{key: values[:3] for key, values in found.items()} for found in ours]
    same_detections(best, theirs, tolerance, pixels=3)


def _scoring(setting: Setting) -> Iterator[Race]:
    peer = _peer(setting, "scoring.score", images=5000)
    check = functools.partial(same_numbers, tolerance=1e-6)
    title = "COCO scoring, 5,000 images"
    yield Race("scoring", title, ours("scoring.score", images=5000), [peer], check, 20.0)


def _loading(setting: Setting) -> Iterator[Race]:
    folders = {
        size: setting.scratch / f"photographs{size[0]}" for size in [(480, 640), (1536, 2048)]
    }
    for (size, folder), count in zip(folders.items(), (128, 16), strict=True):
        result_of(ours("loading.photographs", folder=folder, count=count, size=size))
    for (height, width), augment in [
        ((480, 640), ("color_jitter", "zoom_out", "ssd_crop", "flip")),
        ((480, 640), ("flip",)),
        ((1536, 2048), ("flip",)),
    ]:
        case = dict(folder=folders[height, width], augment=augment)
        ways = {"tensors": dict(pillow=False), "Pillow": dict(pillow=True)}
        if augment == ("flip",):  # A crop needs the pixels.
            ways["Pillow, at reduced size"] = dict(pillow=True, draft=True)
        yield Race(
            "loading",
            f"Loading {width}x{height} JPEGs with {', '.join(augment)}",
            ours("loading.epoch", **case),
            _ways(_peer(setting, "loading.epoch", **case), ways),
            functools.partial(same_numbers, tolerance=0),
        )


def _growth(setting: Setting) -> Iterator[Race]:
    """Here the peer is jaxdet on a tenth of the work, so a ratio of 0.1 is linear growth."""
    for title, larger in dict(
        boxes={"objects": 320}, classes={"classes": 80}, batch={"batch": 80}
    ).items():
        yield Race(
            "growth",
            f"The default step at ten times the {title}",
            ours("models.default_step", **larger),
            [ours("models.default_step")._replace(way="a tenth of that")],
            lambda *losses: None,
            0.1,
        )


GROUPS: dict[str, Callable[[Setting], Iterator[Race]]] = {
    **{name: functools.partial(_model, name) for name in ARCHITECTURES},
    "parts": _parts,
    "darknet": _darknet,
    "scoring": _scoring,
    "loading": _loading,
    "growth": _growth,
}
