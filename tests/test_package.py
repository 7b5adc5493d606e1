import json
import os
import platform
import subprocess
import sys

from tests.references import ROOT
from tests.samples import TINY_SSD, flags


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def test_importing_has_no_side_effect():
    code = """
import json, sys, jax, jaxdet
from jax._src import xla_bridge
names = [getattr(jaxdet, name) for name in jaxdet.__all__]
frameworks = [name for name in ("tensorflow", "torch") if name in sys.modules]
started, cache = xla_bridge.backends_are_initialized(), jax.config.jax_compilation_cache_dir
print(json.dumps([started, cache, frameworks]))
"""
    assert json.loads(python(code).stdout) == [False, None, []]


def test_the_allocator_is_left_alone_where_a_gpu_may_run(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    code = """
import sys
from jaxdet.runtime import keeps_freed_memory
sys.path.append(sys.argv[1])
print(keeps_freed_memory())
"""
    answers = [python(code, tmp_path, JAX_PLATFORMS=name).stdout.strip() for name in ("", "cpu")]
    assert answers == ["False", str(platform.libc_ver()[0] == "glibc")]


def test_a_first_run_needs_no_network_tensorflow_or_pytorch(tmp_path):
    code = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("reached for", arguments, file=sys.stderr, flush=True)
        os._exit(9)
sys.addaudithook(refuse)
from jaxdet.cli.main import main
status = main()
assert not {"tensorflow", "torch"} & set(sys.modules)
sys.exit(status)
"""
    arguments = "--config=ssd", f"--workdir={tmp_path / 'run'}", *flags(TINY_SSD)
    result = python(code, *arguments, JAXDET_CACHE=str(tmp_path / "cache"))
    assert "step 4/4" in result.stderr
    assert result.stdout.startswith("Step 4 on 'val'")
    assert any((tmp_path / "cache/xla").glob("jit_train_step*"))
