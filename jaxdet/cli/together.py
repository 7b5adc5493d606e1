"""One command in several processes: the main one speaks, and none is left waiting."""

import contextlib
import io
import logging
import os
import re
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator

import jax

from jaxdet import hosts
from jaxdet.cluster import join_hosts
from jaxdet.errors import UserError

_LOST = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED")
_LAST_WORDS = 2.0  # Seconds. JAX aborts the other processes as soon as the main one is gone.


@contextlib.contextmanager
def joined(flags: Namespace) -> Iterator[None]:
    """For the commands that have the flags."""
    if "num_processes" in flags:
        join_hosts(flags.coordinator_address, flags.num_processes, flags.process_id)
    if not jax.distributed.is_initialized():
        yield
        return
    if not hosts.is_main():
        logging.getLogger("jaxdet").setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(sys.stdout if hosts.is_main() else io.StringIO()):
            yield
        hosts.on_each(lambda: None)  # JAX's own meeting at the exit gives up on a late process.
    except (UserError, OSError):
        raise
    except Exception as error:
        if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and _LOST.search(str(error)):
            raise UserError(
                f"Process {jax.process_index()} has lost another process: "
                f"{str(error).splitlines()[0]}\nThat one's output may say why. Start them all "
                "again, and a run resumes from its last checkpoint."
            ) from error
        traceback.print_exc()
        leave(1)


def leave(status: int) -> int:
    """After a fault. A usual exit would wait for processes that are waiting for this one."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_LAST_WORDS * hosts.is_main())
        os._exit(status)
    return status
