"""The device mesh. One device is a mesh of one."""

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


def round_up(batch_size: int) -> int:
    """The least batch size from this one on that the devices can share."""
    return -(-batch_size // jax.device_count()) * jax.device_count()
