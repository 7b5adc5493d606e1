"""Takes a training step and an evaluation with every `pipeline.config` under a folder.

    python -m experiments.tfod_zoo path/to/configs

Each runs at its own input size, from its own initialisers, on the generated set.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OVERRIDES = {
    "data.path": "",
    "init.checkpoint": "",
    "train.steps": 1,
    "train.batch_size": 2,
    "eval.max_images": 2,
}


def outcome(config: Path, workdir: Path) -> str:
    flags = [f"--config.{field}={value}" for field, value in OVERRIDES.items()]
    command = [sys.executable, "main.py", f"--config={config}", f"--workdir={workdir}", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return f"status {done.returncode}: {done.stderr.strip().rpartition(', line ')[2][:140]}"
    row = json.loads((workdir / "metrics.jsonl").read_bytes())
    return ", ".join(f"{key} {row[key]:.4g}" for key in ("train/loss", "val/loss", "val/AP"))


def main() -> None:
    for config in sorted(Path(sys.argv[1]).rglob("*.config")):
        with tempfile.TemporaryDirectory() as folder:
            start, result = time.monotonic(), outcome(config, Path(folder))
        print(f"{config.name}  {time.monotonic() - start:.0f} s  {result}", flush=True)


if __name__ == "__main__":
    main()
