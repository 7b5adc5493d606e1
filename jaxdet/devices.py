"""The device mesh. One device is a mesh of one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def mesh() -> Mesh:
    # Not `jax.make_mesh`, whose explicit axes break batched gathers.
    return Mesh(jax.devices(), ("data",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_image() -> NamedSharding:
    """Splits the first axis over the devices."""
    return NamedSharding(mesh(), PartitionSpec("data"))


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
    """The least batch size from this one on that the devices can share."""
    return -(-batch_size // jax.device_count()) * jax.device_count()
