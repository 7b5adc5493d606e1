import gc
import logging
import os
from pathlib import Path

import filelock
import hypothesis
import jax
import pytest
from jaxlib import xla_client

import jaxdet
import jaxdet.devices
from jaxdet.runtime import cache_dir, tune_process
from tests.exports import PICTURE
from tests.samples import write, write_outlined, write_voc

gc.set_threshold(200_000)  # Tracing makes millions of objects, and collecting them is slow.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU rounds float32 otherwise.
# Nor would it keep its sums in one order, or divide exactly, which an IoU at a threshold needs.
_EXACT = "--xla_gpu_deterministic_ops=true --xla_backend_extra_options=-nvptx-prec-divf32=2"
os.environ["XLA_FLAGS"] = _FLAGS = f"{_EXACT} {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share its memory.
_OPTIONS = jaxdet.devices.compiler_options


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before the test's fixtures, whatever their scope, and for the processes that it starts."""
    marker = item.get_closest_marker("unoptimised")
    is_on = marker is not None and marker.args != (False,)
    jax.config.update("jax_disable_most_optimizations", is_on)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(is_on))
    # XLA's older code generator takes half the time on a small model. The tests of parity, and the
    # slow ones that train a real config, keep to the usual one.
    is_real = any(map(item.get_closest_marker, ("reference", "slow")))
    is_older = is_on or not is_real or item.get_closest_marker("tiny") is not None
    # This process reads XLA_FLAGS once, here.
    xla_client.CompileOptions().executable_build_options.debug_options  # noqa: B018
    os.environ["XLA_FLAGS"] = _FLAGS + " --xla_cpu_use_fusion_emitters=false" * is_older
    older = {"xla_cpu_use_fusion_emitters": False} if is_older else {}
    jaxdet.devices.compiler_options = lambda *arguments: _OPTIONS(*arguments) | older


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for all the workers of a test run, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    os.environ["JAXDET_CACHE"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    )
    tune_process()


@pytest.fixture(autouse=True)
def _operations_at_a_users_precision(request):
    """Unlike a network, they must ask for float32 themselves."""
    with jax.default_matmul_precision(None if request.path.parent.name == "ops" else "highest"):
        yield


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command line installs its own log handler, which would hide records from `caplog`."""
    yield
    log = logging.getLogger("jaxdet")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    """A folder that holds `a.png`."""
    return write(tmp_path_factory.mktemp("pictured") / "a.png", PICTURE).parent


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """A small VOC dataset. Tests must not change it."""
    return write_voc(tmp_path_factory.mktemp("blocks"))


@pytest.fixture(scope="session")
def outlined(tmp_path_factory):
    """The same, with masks."""
    return write_outlined(tmp_path_factory.mktemp("outlined"))


@pytest.fixture(scope="session")
def default_run(_private_cache):
    """The default SSD on the generated set: trained once for all workers, unless one is at hand."""
    folder = Path(os.environ.get("JAXDET_DEFAULT_RUN", cache_dir() / "default_run"))
    with filelock.FileLock(f"{folder}.lock"):
        jaxdet.train("ssd", folder)
    return folder
