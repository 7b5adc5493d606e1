"""One command in several processes, of which the main one speaks."""

import contextlib
import io
import logging
import re
from argparse import Namespace
from collections.abc import Iterator

import jax

from jaxdet import cluster, hosts
from jaxdet.errors import UserError

_LOST = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED")


@contextlib.contextmanager
def joined(flags: Namespace) -> Iterator[None]:
    """For the commands that have the flags."""
    if "num_processes" in flags:
        cluster.join_hosts(flags.coordinator_address, flags.num_processes, flags.process_id)
    if not jax.distributed.is_initialized():
        yield
        return
    if not hosts.is_main():
        logging.getLogger("jaxdet").setLevel(logging.ERROR)
    try:
        with (
            cluster.libraries_on_stderr() as stdout,
            contextlib.redirect_stdout(stdout if hosts.is_main() else io.StringIO()),
        ):
            yield
        hosts.on_each(lambda: None)  # JAX's own meeting at the exit gives up on a late process.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not _LOST.search(str(error)):
            raise
        raise UserError(
            f"Process {jax.process_index()} has lost another process: "
            f"{str(error).splitlines()[0]}\nThat one's output may say why. Start them all again, "
            "and a run resumes from its last checkpoint."
        ) from error
