"""Parses the command line, and turns a user's mistake into a few lines and exit status 2."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

import jaxdet
from jaxdet.errors import UserError, suggest

_OVERRIDES = "--config.a.b=VALUE overrides any field of the config."
_CONFIG = (
    "FILE.py, Darknet's FILE.cfg, or a built-in name such as ssd, with an optional :VARIANT; or "
    "the TF Object Detection API's pipeline.config"
)
_WRITTEN = ("coco", "voc", "yolo", "tfrecord", "tfds", "config")


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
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
    evaluate.add_argument(
        "--split", metavar="NAME", help="default: the run's first evaluation split"
    )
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
    predict = command("predict", "Detect in an image, or in every image under a folder.")
    predict.add_argument("--input", required=True, metavar="PATH")
    predict.add_argument(
        "--output", required=True, metavar="DIR", help="for detections.json and drawn copies"
    )
    predict.add_argument(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="the lowest score to keep (default: eval.threshold)",
    )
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
    export.add_argument("--format", required=True, choices=("darknet", "workdir"))
    export.add_argument("--output", required=True, metavar="PATH", help="FILE.weights, or a folder")
    export.add_argument("--cut", type=int, metavar="N", help="only the first N layers' weights")
    export.add_argument("--fold_norm", action="store_true", help="fold batch norm into the kernels")
    export.add_argument("--clear_counter", action="store_true", help="write 0 for the images seen")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")
    train.add_argument("--names", metavar="FILE", help="the same as --config.init.names")
    for sub in (evaluate, predict, export):
        model = sub.add_mutually_exclusive_group(required=True)
        model.add_argument("--workdir", metavar="DIR", help="the run's folder")
        model.add_argument(
            "--weights",
            metavar="FILE",
            action="append",
            help="TensorFlow's, Darknet's or torchvision's, with --config; repeat it for a mean",
        )
        sub.add_argument("--names", metavar="FILE", help="the classes of --weights, or a label map")
        sub.add_argument(
            "--checkpoint",
            default="best",
            help="best (the default), latest or a step; several, with commas, for a mean",
        )
        sub.add_argument(
            "--trust_code", action="store_true", help="import the modules that the workdir names"
        )
        sub.add_argument(
            "--config",
            help="that of --weights; or the run's, to vouch for the modules that it names",
        )
    return parser, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parser()
    overrides, rest, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
            continue
        field, equals, value = word.removeprefix("--config.").partition("=")
        if not equals:  # `--config.a.b 3`, or a bare `--config.a.b` for True.
            value = words.pop(0) if words and not words[0].startswith("--") else "True"
        overrides[field] = value
    if not argv:
        rest = ["--help"]
    elif not rest or rest[0].startswith("-"):
        rest = rest if rest in (["-h"], ["--help"], ["--version"]) else ["train", *rest]
    elif rest[0] not in commands:
        raise UserError(f"There is no command '{rest[0]}'. {suggest(rest[0], commands)}")
    flags = parser.parse_args(rest)
    if getattr(flags, "workdir", None) == "":
        raise UserError("--workdir is empty. Give the run's folder.")
    flags.overrides = overrides
    return flags


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    log = logging.getLogger("jaxdet")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and TFDS remark on their own affairs.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class may have a name that it cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        flags = _parse(sys.argv[1:] if argv is None else argv)
        sys.path.append(os.getcwd())  # For the modules that a config names.
        from jaxdet.cli import commands  # After parsing, so that --help answers at once.

        commands.COMMANDS[flags.command](flags)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
