"""The commands and their flags. It imports little, so that `--help` answers at once."""

from argparse import ArgumentParser

import jaxdet

_OVERRIDES = "--config.a.b=VALUE overrides any field of the config."
_CONFIG = (
    "FILE.py, Darknet's FILE.cfg, or a built-in name such as ssd, with an optional :VARIANT; or "
    "the TF Object Detection API's pipeline.config"
)
_WRITTEN = ("coco", "voc", "yolo", "tfrecord", "tfds", "config")
_EXPORTED = ("stablehlo", "onnx", "safetensors", "darknet", "workdir")
SHORTHANDS = {"tile": "eval.tile", "flip": "eval.flip", "scales": "eval.scales"}  # Their fields.


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """That of the program, and those of its commands by name."""
    parser = ArgumentParser(
        prog="jaxdet",
        description="Object detection in JAX. The default command is train.",
        epilog=_OVERRIDES,
    )
    parser.add_argument("--version", action="version", version=jaxdet.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, job: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=job, description=job, epilog=_OVERRIDES, allow_abbrev=False
        )

    _train(command("train", "Train and evaluate. The same line again resumes."))
    _eval(command("eval", "Score a trained model."))
    _predict(command("predict", "Detect in an image or a video, or in all those under a folder."))
    _sweep(command("sweep", "Run the trials of a config's sweep(). The same line again goes on."))
    _report(
        command("report", "Write report.html: the curves, errors and config of a run or a sweep.")
    )
    _check(command("check", "Audit the data and the config, and train nothing."))
    _convert(command("convert", "Write a dataset in another format, or a config as Python."))
    _export(command("export", "Write a model for use elsewhere."))
    return parser, commands.choices


def _train(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--config", required=True, help=_CONFIG)
    flag("--workdir", required=True, metavar="DIR", help="the run's folder")
    flag("--names", metavar="FILE", help="the same as --config.init.names")
    _add_processes(parser)


def _eval(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    _add_model(parser, or_detections=True)
    flag("--json", metavar="FILE", help="also write the scores here")
    flag("--results", metavar="FILE", help="also write the detections here, as COCO results")
    flag("--valid", metavar="DIR", help="also write the VOC and COCO files of Darknet's valid here")
    flag("--follow", action="store_true", help="score each checkpoint of a run as it appears")
    flag(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="how long --follow waits for the next (default: 3600)",
    )
    flag("--errors", action="store_true", help="also say where AP is lost, and how sure it is")
    _add_scoring(parser)
    _add_detecting(parser)
    _add_processes(parser)


def _predict(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    _add_model(parser)
    flag("--input", required=True, metavar="PATH", help="an image, a video or a folder")
    flag("--output", required=True, metavar="DIR", help="for detections.json and drawn copies")
    flag(
        "--format", action="append", metavar="NAME", help="also write coco or yolo results, or both"
    )
    flag("--no_draw", action="store_true", help="write no drawn copies")
    _add_detecting(parser)


def _sweep(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--config", required=True, help="FILE.py or a built-in name[:VARIANT]")
    flag("--workdir", required=True, metavar="DIR", help="gets a folder for each trial")
    flag("--trial", type=int, metavar="K", help="run only this one, counted from 0")


def _report(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--workdir", required=True, metavar="DIR", help="a run's or a sweep's folder")
    flag("--checkpoint", default="best", help="best (the default), latest or a step")
    flag("--config", help="the run's, to vouch for the modules that it names")
    _add_trust(parser)
    _add_scoring(parser)
    _add_detecting(parser)


def _check(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--config", required=True, help=_CONFIG)
    flag("--output", metavar="DIR", help="for the pictures (default: in the cache)")
    flag("--workdir", metavar="DIR", help="the same as --output=DIR/check")


def _convert(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--input", metavar="PATH", help="the dataset, as in data.path")
    flag("--config", help="a config whose dataset to take, in place of --input")
    flag("--format", required=True, choices=_WRITTEN)
    flag(
        "--output",
        required=True,
        metavar="DIR",
        help="a new or empty folder; for a config, FILE.py",
    )
    flag("--split", action="append", metavar="NAME", help="may be repeated (default: all)")


def _export(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    _add_model(parser)
    flag("--format", required=True, choices=_EXPORTED)
    flag("--output", required=True, metavar="PATH", help="a file or a folder")
    flag = parser.add_argument_group("with --format=darknet").add_argument
    flag("--cut", type=int, metavar="N", help="only the first N layers' weights")
    flag("--fold_norm", action="store_true", help="fold batch norm into the kernels")
    flag("--clear_counter", action="store_true", help="write 0 for the images seen")


def _add_model(parser: ArgumentParser, or_detections: bool = False) -> None:
    source = parser.add_mutually_exclusive_group(required=not or_detections).add_argument
    source("--workdir", metavar="DIR", help="the run's folder")
    source(
        "--weights",
        metavar="FILE",
        action="append",
        help="a safetensors export; or with --config, TensorFlow's, Darknet's or "
        "torchvision's; repeat it for a mean",
    )
    if or_detections:
        source("--detections", metavar="FILE", help="COCO results to score, in place of a model")
    flag = parser.add_argument
    flag("--names", metavar="FILE", help="the classes of --weights, or a label map")
    flag(
        "--checkpoint",
        default="best",
        help="best (the default), latest or a step; several, with commas, for a mean",
    )
    flag("--config", help="that of --weights; or the run's, to vouch for the modules that it names")
    _add_trust(parser)


def _add_trust(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--trust_code", action="store_true", help="import the modules that the workdir names")


def _add_scoring(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--split", metavar="NAME", help="default: the run's first evaluation split")
    flag("--against", metavar="PATH", help="a run, or COCO results, to compare with")


def _add_detecting(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="the lowest score to keep (default: eval.threshold)",
    )
    flag(
        "--tile",
        nargs="?",
        const="native",
        metavar="PIXELS",
        help="cover each image with tiles of this longer side (alone: the network's own size)",
    )
    flag("--flip", action="store_const", const="True", help="average with the mirror image")
    flag("--scales", metavar="A,B", help="average over these multiples of data.size")


def _add_processes(parser: ArgumentParser) -> None:
    flag = parser.add_argument_group("several processes (Slurm and MPI fill these in)").add_argument
    flag("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    flag("--num_processes", type=int, metavar="N", help="1: this one runs alone")
    flag("--process_id", type=int, metavar="K", help="counted from 0")
