"""`jax.export`'s serialised StableHLO, for any batch size, on a CPU or an NVIDIA GPU."""

import contextlib
from collections.abc import Iterator

import jax

from jaxdet.interop.portable.function import Arrays, Function

_TRACEBACKS = "jax_traceback_in_locations_limit"


@contextlib.contextmanager
def _without_paths() -> Iterator[None]:
    """Each operation would name the files that it was traced in, and so this machine's folders."""
    before = jax.config.values[_TRACEBACKS]
    jax.config.update(_TRACEBACKS, 0)
    try:
        yield
    finally:
        jax.config.update(_TRACEBACKS, before)


def written(function: Function, example: Arrays) -> bytes:
    # Under `vmap` the detector's own code sees no symbolic length, which `len` could not give.
    [batch] = jax.export.symbolic_shape("batch")
    inputs = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in example.values()]
    export = jax.export.export(jax.jit(jax.vmap(function.one)), platforms=("cpu", "cuda"))
    with _without_paths():
        return bytes(export(*inputs).serialize())


def run(content: bytes, inputs: Arrays) -> Arrays:
    return jax.device_get(jax.export.deserialize(bytearray(content)).call(*inputs.values()))
