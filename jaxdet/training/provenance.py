"""What it takes to repeat a run: a line of `provenance.jsonl` for each time that it was started."""

import collections
import contextlib
import datetime
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.config import as_plain, complete
from jaxdet.config_files import files_run
from jaxdet.data.dataset import Dataset
from jaxdet.training.durable import read_lines, write_lines
from jaxdet.training.workdir import Workdir
from jaxdet.user_code import watch_imports
from jaxdet.version import __version__

_VARIABLES = ("XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64", "NVIDIA_TF32_OVERRIDE")

Fingerprints = dict[str, dict[str, Any]]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def fingerprint(dataset: Dataset) -> dict[str, Any]:
    """Of a split as it was read, wherever it lies. Masks count only by their stated areas."""
    rows = dataset.objects
    columns = [rows[name] for name in ("image", "box", "label", "crowd", "difficult", "area")]
    names = [record.name for record in dataset.records]
    files = sorted((r.name, r.seen.digest) for r in dataset.records if r.seen)
    return dict(
        images=len(dataset),
        boxes=len(rows),
        order=_digest(json.dumps(names).encode()),
        files=_digest(*(digest for _, digest in files)),
        labels=_digest(*(np.ascontiguousarray(x, "<f4").tobytes() for x in columns)),
    )


def _git(file: Path) -> tuple[str, dict[str, Any]] | None:
    """The repository that tracks a file of code, and its state."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=20)
        return os.fsdecode(done.stdout).strip()

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        git("ls-files", "--error-unmatch", "--", file.name)
        return git("rev-parse", "--show-toplevel"), dict(
            commit=git("rev-parse", "HEAD"),
            branch=git("rev-parse", "--abbrev-ref", "HEAD"),
            modified=[*filter(None, git("diff", "--name-only", "-z", "HEAD").split("\0"))],
        )
    return None


def _code(config: ConfigDict) -> list[Path]:
    """jaxdet, the program, its config files, and the modules that the config names."""
    with watch_imports() as named:
        complete(config)
    modules = [__name__, "__main__", *(name.partition(":")[0].partition(".")[0] for name in named)]
    files = (getattr(sys.modules.get(module), "__file__", None) for module in modules)
    return [Path(file).resolve() for file in (*files, *sorted(files_run)) if file]


def record(workdir: Workdir, config: ConfigDict, step: int, data: Fingerprints) -> None:
    """A start from step 0 is a new run, which forgets the earlier starts."""
    installed = reversed([*importlib.metadata.distributions()])  # The first on the path counts.
    packages = {d.name: d.version for d in installed if d.name}
    line = dict(
        step=step,
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=sys.orig_argv,
        directory=os.getcwd(),
        git=dict(filter(None, map(_git, dict.fromkeys(_code(config))))),
        devices=collections.Counter(device.device_kind for device in jax.devices()),
        processes=jax.process_count(),
        platform=f"{platform.platform()}, {os.cpu_count()} cores",
        backend=jax.devices()[0].client.platform_version,
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        versions=dict(python=platform.python_version())
        | dict(sorted(packages.items()), jaxdet=__version__),
        data=data,
        config=as_plain(config),
    )
    write_lines(workdir.provenance, [*(read_lines(workdir.provenance) if step else ()), line])


def data_changes(workdir: Workdir, data: Fingerprints) -> list[str]:
    """Since the last start. A run that was last started without this record shows none."""
    lines = read_lines(workdir.provenance)
    before: Mapping[str, Any] = lines[-1].get("data", {}) if lines else {}
    changes = []
    for split, new in data.items():
        old = new | before.get(split, {})
        if old["images"] != new["images"]:
            changes.append(f"'{split}' had {old['images']} images and now has {new['images']}")
        elif old["order"] != new["order"]:
            changes.append(f"the images of '{split}' have other names, or another order")
        else:
            if old["files"] != new["files"]:
                changes.append(f"image files of '{split}' have other contents")
            if old["labels"] != new["labels"]:
                counts = f"{old['boxes']} boxes then, {new['boxes']} now"
                changes.append(f"labels of '{split}' have been edited ({counts})")
    return changes
