"""`tfds:NAME`: a dataset in TFDS's own folder, prepared first if it is not there."""

import contextlib
import importlib.util
import json
import logging
import os
import re
import sys
from pathlib import Path

from jaxdet.data.formats.tfds import INFO, is_finished, newest
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

_REQUEST = re.compile(r"(\w+)(?:/(\w[\w.-]*))?(?::([\d*]+\.[\d*]+\.[\d*]+))?")


def prepared(request: str) -> Path:
    """The folder of `NAME`, `NAME/CONFIG` or `NAME/CONFIG:VERSION`."""
    if not (parts := _REQUEST.fullmatch(request)):
        raise UserError(f"data.path: write tfds:{request} as tfds:NAME, or NAME/CONFIG:1.0.0.")
    name, config, version = parts.groups("")
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    with contextlib.suppress(OSError, ValueError, KeyError):
        metadata = json.loads((data_dir / name / ".config/metadata.json").read_bytes())
        config = config or metadata["default_config_name"]
    for pattern in (f"{version or '*.*.*'}/{INFO}", f"*/{version or '*.*.*'}/{INFO}"):
        found = (data_dir / name / config).glob(pattern)
        if finished := list(filter(is_finished, found)):
            return newest(finished).parent.absolute()
    return _prepare(request, name, data_dir)


def _prepare(request: str, name: str, data_dir: Path) -> Path:
    import tensorflow_datasets.public_api as tfds
    from tensorflow_datasets.core import registered

    try:  # Not `tfds.builder_cls`, which asks the network about a name that it does not know.
        builder_class = registered.imported_builder_cls(name)
    except registered.DatasetNotFoundError:
        raise UserError(
            f"data.path: '{name}' is neither prepared in {data_dir} nor in the TFDS catalogue."
        ) from None
    is_catalogued = builder_class.__module__.startswith("tensorflow_datasets.")
    if is_catalogued and importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"tfds:{request} is not prepared in {data_dir}, and preparing a set from the TFDS "
            "catalogue needs TensorFlow.\nInstall jaxdet's `tfds` extra, with "
            'pip install ".[tfds]". Once prepared, the set is read without it.'
        )
    log.info("Preparing tfds:%s, once, in %s.", request, data_dir)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints as it works.
            builder = tfds.builder(request, data_dir=data_dir, file_format="array_record")
            if "objects" not in builder.info.features:
                raise ValueError("it has no `objects`, so it is not laid out as `voc` or `coco`")
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except (ValueError, AssertionError, ImportError, tfds.download.DownloadError) as error:
        raise UserError(f"tfds:{request} could not be prepared: {error}") from error
    return Path(builder.data_dir).absolute()
