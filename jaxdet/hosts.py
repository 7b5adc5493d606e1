"""What the processes of one run tell each other. A lone process is a run of one, and pays nothing.

Every process must make the same calls here, in the same order. The first is the main one: it alone
reads and writes the workdir.
"""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from jaxdet import devices
from jaxdet.errors import Interrupted, UserError, first_few, printable

T = TypeVar("T")
P = ParamSpec("P")

_CHUNK = 4**12  # Bytes that cross at once.


def is_main() -> bool:
    return jax.process_index() == 0


def share(count: int) -> range:
    """This process's part of so many things. The parts follow one another, and cover them once."""
    index, parts = jax.process_index(), jax.process_count()
    return range(-(-count * index // parts), -(-count * (index + 1) // parts))


@functools.cache
def _maximum() -> Callable[[jax.Array], jax.Array]:
    return jax.jit(functools.partial(jnp.max, axis=0), out_shardings=devices.replicated())


def largest(numbers: np.ndarray) -> jax.Array:
    """Each number's maximum over the processes. It returns at once; reading the result waits."""
    shape, own = (jax.device_count(), len(numbers)), numbers[None]
    return _maximum()(jax.make_array_from_callback(shape, devices.by_image(), lambda _: own))


def _exchanged(message: bytes) -> list[bytes]:
    """Each process writes its bytes into its own stretch of zeros, and the maximum holds all."""
    index, lengths = jax.process_index(), np.zeros(jax.process_count(), np.int64)
    lengths[index] = len(message)
    ends = np.asarray(largest(lengths.view(np.uint8))).view(np.int64).cumsum().tolist()
    size = min(_CHUNK, 4 ** math.ceil(math.log(ends[-1], 4)))  # Few sizes, as each one compiles.
    data = np.zeros(math.ceil(ends[-1] / size) * size, np.uint8)
    data[ends[index] - len(message) : ends[index]] = np.frombuffer(message, np.uint8)
    for chunk in data.reshape(-1, size):
        chunk[:] = largest(chunk)
    return [part.tobytes() for part in np.split(data, ends)[:-1]]


def on_each(function: Callable[[], T]) -> list[T]:
    """What it gives in each process: arrays, bytes, texts and numbers, in lists and dictionaries.

    A fault or an interruption in one process is raised in all, so that none waits for ever.
    """
    if jax.process_count() == 1:
        return [function()]
    own: BaseException | None = None
    outcome: dict[str, Any]
    try:
        outcome = {"value": function()}
    except Interrupted as error:
        own, outcome = error, {"signal": error.number}
    except Exception as error:
        text = str(error) if isinstance(error, UserError | OSError) else repr(error)
        own, outcome = error, {"fault": printable(text)}
    message = serialization.msgpack_serialize(outcome)
    outcomes = [serialization.msgpack_restore(part) for part in _exchanged(message)]
    if own:
        raise own
    for index, outcome in enumerate(outcomes):
        if "fault" in outcome:
            raise UserError(f"Process {index}: {outcome['fault']}")
        if "signal" in outcome:
            raise Interrupted(outcome["signal"])
    return [outcome["value"] for outcome in outcomes]


def on_main(function: Callable[[], T]) -> T:
    """What it gives in the main process, which alone runs it."""
    value: Any = on_each(lambda: function() if is_main() else None)[0]
    return value


def main_only(function: Callable[P, None]) -> Callable[P, None]:
    """A decorator for what writes."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        on_main(lambda: function(*args, **kwargs))

    return run


def check_same(facts: Mapping[str, Any]) -> None:
    """Processes that differ would mix two runs, or wait for each other at different steps."""
    first, *others = map(json.loads, on_each(lambda: json.dumps(facts)))
    for index, other in enumerate(others, 1):
        if unlike := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(
                f"Processes 0 and {index} differ in {first_few(unlike)}.\nGive all the same "
                "command and data or, if they are separate runs, --num_processes=1."
            )
