"""Finding real data and recorded values."""

import ast
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests/golden"
SHARED = Path(os.environ.get("JAXDET_TEST_DATA", ROOT.parent / "shared")).absolute()


def lacking(reason):
    """A test that cannot run skips; but not in CI, which must run them all."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def real_data(name):
    path = SHARED / "data" / name
    if not path.exists():
        lacking(f"{path} is absent; set JAXDET_TEST_DATA to the folder that holds data/{name}")
    return path


def recorded(name):
    return SHARED / "reference" / name if (SHARED / "reference" / name).exists() else GOLDEN / name


def tfod_cases(component):
    """Runs a test on each recorded case, as `case` (its settings) and `arrays`."""
    path = recorded(f"tfod/components/{component}.json")
    with np.load(path.with_suffix(".npz")) as file:
        cases = [
            pytest.param(
                case,
                {key: file[f"{name}/{key}"] for key in case["inputs"] + case["outputs"]},
                id=name,
            )
            for name, case in json.loads(path.read_text()).items()
        ]
    return lambda test: pytest.mark.reference(
        pytest.mark.parametrize(("case", "arrays"), cases)(test)
    )


def proto(text):
    """The fields of a flat protobuf message."""
    fields = {}
    for key, value in re.findall(r"(\w+): *(\[.*?\]|[^\s}]+)", text):
        value = {"true": "True", "false": "False"}.get(
            value, repr(value) if value.isalpha() else value
        )
        fields[key] = ast.literal_eval(value)
    return fields


def xyxy(boxes):
    """From yxyx, or back. It also puts a box code in the other order."""
    return np.asarray(boxes)[..., [1, 0, 3, 2]]


def darknet_cases(*patterns):
    """Runs a test on each recorded file that matches, as `path`."""
    paths = [path for pattern in patterns for path in sorted(recorded("darknet").glob(pattern))]
    assert paths
    cases = pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)
    return lambda test: pytest.mark.reference(cases(test))


def assert_agrees(ours, theirs, tolerance=1e-4):
    """To within a share of the largest recorded value, or of 1 if that is more."""
    scale = max(1, np.abs(theirs).max(initial=0))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
