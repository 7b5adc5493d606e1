"""The device mesh. One device is a mesh of one."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdet.errors import UserError

_WORTH_SHARDING = 1024  # Numbers in an array.


def is_host() -> bool:
    """Whether the devices are the CPU itself, so that nothing crosses to reach them."""
    return jax.default_backend() == "cpu"


def mesh(local: bool = False) -> Mesh:
    """Of all devices, process by process, for training; or of this process's, for inference."""
    every = sorted(jax.devices(), key=lambda device: device.process_index)
    # Not `jax.make_mesh`, whose explicit axes break batched gathers.
    return Mesh(jax.local_devices() if local else every, ("data",))


def replicated(local: bool = False) -> NamedSharding:
    return NamedSharding(mesh(local), PartitionSpec())


def by_image() -> NamedSharding:
    """Splits the first axis over the devices."""
    return NamedSharding(mesh(), PartitionSpec("data"))


def by_weight(array: Any) -> NamedSharding:
    """Splits the longest axis that the devices can share. A small array stays whole."""
    fitting = [axis for axis, size in enumerate(array.shape) if size % jax.device_count() == 0]
    if not fitting or array.size < _WORTH_SHARDING:
        return replicated()
    longest = max(fitting, key=array.shape.__getitem__)
    return NamedSharding(mesh(), PartitionSpec(*[None] * longest, "data"))


def spread(array: Any, sharding: NamedSharding) -> jax.Array:
    """Of one that all processes have. `jax.device_put` would first compare their copies."""
    return jax.make_array_from_callback(array.shape, sharding, lambda part: np.array(array[part]))


def on_host(tree: Any) -> Any:
    """A copy in NumPy's arrays. If other processes hold parts of it, they must all call this."""

    def whole(x: jax.Array) -> Any:
        is_here = x.is_fully_addressable or x.is_fully_replicated
        return x if is_here else multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(whole, tree)))


def compiler_options(deterministic: bool = False) -> dict[str, Any]:
    """Without `deterministic`, a GPU picks kernels by timing them, and sums in no fixed order."""
    # Unasked, XLA uses half of AVX-512.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if is_host():  # It would drop every `optimization_barrier`, and then merge what they part.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options | ({"xla_gpu_deterministic_ops": True} if deterministic else {})


def jit(function: Callable[..., Any]) -> Any:
    return jax.jit(function, compiler_options=compiler_options())


@contextlib.contextmanager
def explaining_memory(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX's fast path raises the second.
        found = re.search(r"(Out of memory|RESOURCE_EXHAUSTED: (?!Out of)).*", str(error))
        if isinstance(error, UserError) or not found:
            raise
        raise UserError(f"A device has run out of memory: {found[0]}\n{advice()}") from error


def per_image(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap`, with each device keeping to its own images.

    Left to itself, the partitioner gathers the whole batch for a top-k, and makes all devices meet
    on every turn of a loop.
    """

    def run(*batches: Any) -> Any:
        mapped, count, share = jax.vmap(function), jax.device_count(), by_image().spec
        is_divided = jax.sharding.get_abstract_mesh().manual_axes  # Inside a `shard_map` already.
        if count == 1 or is_divided or len(jax.tree.leaves(batches)[0]) % count:
            return mapped(*batches)
        divided = jax.shard_map(
            mapped, mesh=mesh(), in_specs=share, out_specs=share, check_vma=False
        )
        return divided(*batches)

    return run


def round_up(batch_size: int) -> int:
    """The least batch size from this one on that this process's devices can share."""
    return -(-batch_size // jax.local_device_count()) * jax.local_device_count()
