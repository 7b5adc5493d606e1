"""The commands and their flags. It imports little, so that `--help` answers at once."""

import argparse

import jaxdet

_OVERRIDES = "--config.a.b=VALUE overrides any field of the config."
_CONFIG = (
    "FILE.py, Darknet's FILE.cfg, or a built-in name such as ssd, with an optional :VARIANT; or "
    "the TF Object Detection API's pipeline.config"
)
_WRITTEN = ("coco", "voc", "yolo", "tfrecord", "tfds", "config")
_EXPORTED = ("stablehlo", "onnx", "safetensors", "darknet", "workdir")
SHORTHANDS = {"tile": "eval.tile", "flip": "eval.flip", "scales": "eval.scales"}  # Their fields.


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="jaxdet",
        description="Object detection in JAX. The default command is train.",
        epilog=_OVERRIDES,
    )
    parser.add_argument("--version", action="version", version=jaxdet.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, job: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=job, description=job, epilog=_OVERRIDES, allow_abbrev=False
        )

    train = command("train", "Train and evaluate. The same line again resumes.")
    train.add_argument("--config", required=True, help=_CONFIG)
    evaluate = command("eval", "Score a trained model.")
    evaluate.add_argument("--json", metavar="FILE", help="also write the scores here")
    evaluate.add_argument(
        "--results", metavar="FILE", help="also write the detections here, as COCO results"
    )
    evaluate.add_argument(
        "--valid", metavar="DIR", help="also write the VOC and COCO files of Darknet's valid here"
    )
    evaluate.add_argument(
        "--follow", action="store_true", help="score each checkpoint of a run as it appears"
    )
    evaluate.add_argument(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="how long --follow waits for the next (default: 3600)",
    )
    evaluate.add_argument(
        "--errors", action="store_true", help="also say where AP is lost, and how sure it is"
    )
    predict = command("predict", "Detect in an image or a video, or in all those under a folder.")
    predict.add_argument("--input", required=True, metavar="PATH")
    predict.add_argument(
        "--output", required=True, metavar="DIR", help="for detections.json and drawn copies"
    )
    predict.add_argument(
        "--format", action="append", metavar="NAME", help="also write coco or yolo results, or both"
    )
    predict.add_argument("--no_draw", action="store_true", help="write no drawn copies")
    sweep = command("sweep", "Run the trials of a config's sweep(). The same line again goes on.")
    sweep.add_argument("--config", required=True, help="FILE.py or a built-in name[:VARIANT]")
    sweep.add_argument(
        "--workdir", required=True, metavar="DIR", help="gets a folder for each trial"
    )
    sweep.add_argument("--trial", type=int, metavar="K", help="run only this one, counted from 0")
    report = command(
        "report", "Write report.html: the curves, errors and config of a run or a sweep."
    )
    report.add_argument(
        "--workdir", required=True, metavar="DIR", help="a run's or a sweep's folder"
    )
    report.add_argument("--checkpoint", default="best", help="best (the default), latest or a step")
    report.add_argument("--config", help="the run's, to vouch for the modules that it names")
    check = command("check", "Audit the data and the config, and train nothing.")
    check.add_argument("--config", required=True, help=_CONFIG)
    check.add_argument("--output", metavar="DIR", help="for the pictures (default: in the cache)")
    check.add_argument("--workdir", metavar="DIR", help="the same as --output=DIR/check")
    convert = command("convert", "Write a dataset in another format, or a config as Python.")
    convert.add_argument("--input", metavar="PATH", help="the dataset, as in data.path")
    convert.add_argument("--config", help="a config whose dataset to take, in place of --input")
    convert.add_argument("--format", required=True, choices=_WRITTEN)
    convert.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help="a new or empty folder; for a config, FILE.py",
    )
    convert.add_argument(
        "--split", action="append", metavar="NAME", help="may be repeated (default: all)"
    )
    export = command("export", "Write a model for use elsewhere.")
    export.add_argument("--format", required=True, choices=_EXPORTED)
    export.add_argument("--output", required=True, metavar="PATH", help="a file or a folder")
    export.add_argument("--cut", type=int, metavar="N", help="only the first N layers' weights")
    export.add_argument("--fold_norm", action="store_true", help="fold batch norm into the kernels")
    export.add_argument("--clear_counter", action="store_true", help="write 0 for the images seen")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")
    train.add_argument("--names", metavar="FILE", help="the same as --config.init.names")
    for sub in (evaluate, predict, export):
        model = sub.add_mutually_exclusive_group(required=sub is not evaluate)
        model.add_argument("--workdir", metavar="DIR", help="the run's folder")
        model.add_argument(
            "--weights",
            metavar="FILE",
            action="append",
            help="a safetensors export; or with --config, TensorFlow's, Darknet's or "
            "torchvision's; repeat it for a mean",
        )
        if sub is evaluate:
            model.add_argument(
                "--detections", metavar="FILE", help="COCO results to score, in place of a model"
            )
        sub.add_argument("--names", metavar="FILE", help="the classes of --weights, or a label map")
        sub.add_argument(
            "--checkpoint",
            default="best",
            help="best (the default), latest or a step; several, with commas, for a mean",
        )
        sub.add_argument(
            "--config",
            help="that of --weights; or the run's, to vouch for the modules that it names",
        )
    for sub in (evaluate, predict, export, report):
        sub.add_argument(
            "--trust_code", action="store_true", help="import the modules that the workdir names"
        )
    for sub in (train, evaluate):
        group = sub.add_argument_group("several processes (Slurm and MPI fill these in)")
        group.add_argument(
            "--coordinator_address", metavar="HOST:PORT", help="where process 0 listens"
        )
        group.add_argument("--num_processes", type=int, metavar="N", help="1: this one runs alone")
        group.add_argument("--process_id", type=int, metavar="K", help="counted from 0")
    for sub in (evaluate, report):
        sub.add_argument(
            "--split", metavar="NAME", help="default: the run's first evaluation split"
        )
        sub.add_argument(
            "--against", metavar="PATH", help="a run, or COCO results, to compare with"
        )
    for sub in (evaluate, predict, report):
        sub.add_argument(
            "--threshold",
            type=float,
            metavar="SCORE",
            help="the lowest score to keep (default: eval.threshold)",
        )
        sub.add_argument(
            "--tile",
            nargs="?",
            const="native",
            metavar="PIXELS",
            help="cover each image with tiles of this longer side (alone: the network's own size)",
        )
        sub.add_argument(
            "--flip", action="store_const", const="True", help="average with the mirror image"
        )
        sub.add_argument(
            "--scales", metavar="A,B", help="average over these multiples of data.size"
        )
    return parser, commands.choices
