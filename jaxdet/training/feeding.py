"""This process's share of each batch, made into one batch over all the devices."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet import devices, hosts
from jaxdet.data.prefetching import prefetched
from jaxdet.errors import Interrupted, UserError
from jaxdet.structs import Batch

_AHEAD = 2  # Steps. An answer that was asked for so long ago is there when it is needed.


@contextlib.contextmanager
def fed(
    shares: grain.MapDataset[Batch], data: ConfigDict, check: Callable[[], None]
) -> Iterator[Iterator[Batch]]:
    """What the loader or `check` raises in one process is raised in all, at one step.

    Only the caller's thread touches a device. Each batch crosses to a GPU in uint8, a step
    before it is needed.
    """
    with prefetched(shares, data, check) as stream:
        if jax.process_count() > 1:
            yield _joined(stream)
        elif devices.is_host():
            yield stream
        else:
            yield _one_ahead(jax.device_put(batch, devices.by_image()) for batch in stream)


def _one_ahead(stream: Iterator[Batch]) -> Iterator[Batch]:
    """A batch that cannot be made fails its own step, which may never come."""
    held = next(stream)
    while True:
        try:
            following = next(stream)
        except UserError:
            yield held
            raise
        yield held
        held = following


def _joined(stream: Iterator[Batch]) -> Iterator[Batch]:
    """The processes agree on how many rows the truth is padded to, and on whether to go on."""
    ahead = collections.deque[tuple[Batch | BaseException, jax.Array]]()
    share: Batch | BaseException | None = None
    while True:
        while len(ahead) <= _AHEAD:
            try:
                share = share if isinstance(share, BaseException) else next(stream)
            except (Interrupted, UserError) as error:
                share = error
            offer = (share.truth.valid.shape[1], 0) if isinstance(share, Batch) else (0, 1)
            ahead.append((share, hosts.largest(np.array(offer, np.int32))))
        own, answer = ahead.popleft()
        rows, has_failed = np.asarray(answer).tolist()
        if has_failed:
            hosts.on_each(functools.partial(_raise, own))
        assert isinstance(own, Batch)
        yield _whole(own, rows)


def _raise(share: Batch | BaseException) -> None:
    if isinstance(share, BaseException):
        raise share


def _whole(share: Batch, rows: int) -> Batch:
    def padded(field: np.ndarray) -> np.ndarray:
        return np.pad(field, [(0, 0), (0, rows - field.shape[1]), *[(0, 0)] * (field.ndim - 2)])

    share = share.replace(truth=jax.tree.map(padded, share.truth))
    return jax.make_array_from_process_local_data(devices.by_image(), share)
