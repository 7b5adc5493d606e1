"""The cache folder, and process-wide tuning, which the entry points ask for and no import does."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO

import cv2
import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def cache_dir() -> Path:
    """Where compiled programs, indexes of datasets and the generated one are kept."""
    chosen = os.environ.get("JAXDET_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("jaxdet")


def scratch_file(owner: object) -> BinaryIO:
    """A file that lasts as long as its owner. It is in the cache, since `/tmp` is often memory."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    file = tempfile.TemporaryFile(dir=cache_dir())  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def keeps_freed_memory() -> bool:
    """Not with a GPU: that gains nothing, and its compiler is then several times slower.

    Asking JAX for its devices would start its threads, so this goes by the installed plugins.
    """
    import jax  # Not at the top: opening a dataset uses the cache, and need not wait for JAX.

    plugins = importlib.util.find_spec("jax_plugins")
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not plugins
    return on_cpu and platform.libc_ver()[0] == "glibc"


def _drop_unfinished(folder: Path) -> None:
    """Programs that a kill or a full disk has left in JAX's cache with no date.

    It would warn of them on every compilation, and keep nothing more.
    """
    with contextlib.suppress(OSError):
        names = set(os.listdir(folder))
        for name in names:
            if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
                (folder / name).unlink()


def _trim_after_compiling(event: str, duration_secs: float, **_: object) -> None:
    """The compiler frees hundreds of megabytes, in pieces too small for a step to use."""
    if event == "/jax/core/compile/backend_compile_duration" and duration_secs > 0.5:
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def tune_process() -> None:
    """Keep freed memory, and keep compiled programs. Works best before JAX starts its threads."""
    import jax

    if keeps_freed_memory():
        # XLA frees its scratch buffer after every call. If that goes back to the kernel, faulting
        # it in again takes over half of a CPU step. Only the main arena can hold blocks so large.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never: a large step frees more than any int could say.
        jax.monitoring.register_event_duration_secs_listener(_trim_after_compiling)
    # On a CPU, handing a call to another thread costs a small model a fifth of its speed. That
    # thread's heap also tends to lose its place for XLA's scratch buffer, and so takes another.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    cv2.setNumThreads(0)  # The loader has its own threads; OpenCV's would only spin beside XLA's.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _drop_unfinished(cache_dir() / "xla")
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))
        jax.config.update("jax_compilation_cache_max_size", 2**31)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
