"""Joining the processes that Slurm, MPI or a user has started, on JAX's distributed runtime."""

import contextlib
import importlib.util
import logging
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import TextIO

import jax

from jaxdet import hosts
from jaxdet.errors import UserError
from jaxdet.runtime import tune_process

log = logging.getLogger(__name__)

# The variables that hold the count, the rank and the rank within the host. MPI's come first, since
# its processes inherit the variables of a Slurm job.
_LAUNCHERS = {
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "hydra": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),  # MPICH and Intel MPI.
    "slurm": ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1]")
_START, _SILENCE = 300, 60  # Seconds to wait for all to arrive, and for one that has gone quiet.
_LAST_WORDS = 2.0  # Seconds. JAX aborts the other processes as soon as the main one is gone.


def _launched() -> tuple[str, int, int | None, int | None]:
    """The launcher, and what its variables say."""
    env = os.environ
    for name, variables in _LAUNCHERS.items():
        # A batch script has Slurm's variables too, though it is one process. Only `srun` has this.
        if all(map(env.get, variables)) and (name != "slurm" or "SLURM_STEP_NODELIST" in env):
            count, rank, local = (int(env[variable]) for variable in variables)
            if name == "slurm":  # A shell in a job of many tasks is a step of one.
                count = int(env.get("SLURM_STEP_NUM_TASKS", count))
            return name, count, rank, local
    return "", 1, None, None


def _coordinator(launcher: str) -> str | None:
    """By JAX's own rules. Its public call would also search for clouds, and then connect."""
    from jax._src import clusters

    if launcher == "slurm":
        found: type[clusters.ClusterEnv] = clusters.SlurmCluster
    elif launcher == "ompi" and clusters.OmpiCluster.is_env_present():  # Up to Open MPI 4.
        found = clusters.OmpiCluster
    elif launcher and importlib.util.find_spec("mpi4py"):
        found = clusters.Mpi4pyCluster
    else:
        return None
    return found.get_coordinator_address(_START, os.environ.get("JAX_COORDINATOR_PORT"))


def _keep_cpus_on(host: str) -> None:
    """Left alone, the CPUs' collectives listen on whatever address the machine's name has."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    xla_bridge.register_backend_factory(
        "cpu", lambda: xla_bridge.make_cpu_client(gloo), fail_quietly=False
    )


@contextlib.contextmanager
def libraries_on_stderr() -> Iterator[TextIO]:
    """Gloo announces its connections on standard output. This gives the real one, for results."""
    sys.stdout.flush()
    with open(os.dup(1), "w", errors="backslashreplace") as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            os.dup2(stdout.fileno(), 1)


def leave(status: int) -> int:
    """After a fault. A usual exit would wait for processes that are waiting for this one."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_LAST_WORDS if jax.process_index() == 0 else 0)
        os._exit(status)
    return status


def _check_free(host: str, port: int) -> None:
    """JAX crashes on a port that is taken."""
    family = socket.AF_INET6 if "[" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        raise UserError(
            f"Process 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}.\n"
            "Give another in --coordinator_address, or in JAX_COORDINATOR_PORT."
        ) from error


def _connect(address: str, count: int, rank: int, local: int | None, is_local: bool) -> None:
    # That service swallows SIGTERM in every command, and is heard only between steps.
    jax.config.update("jax_enable_preemption_service", False)
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's would not run in the wait.
    try:
        jax.distributed.initialize(
            address,
            count,
            rank,
            None if "JAX_LOCAL_DEVICE_IDS" in os.environ else local,
            cluster_detection_method="deactivate",
            initialization_timeout=_START,
            heartbeat_timeout_seconds=_SILENCE,
            coordinator_bind_address=address if is_local else None,  # None: on every interface.
        )
    finally:
        signal.signal(signal.SIGINT, before)
    report = sys.excepthook
    sys.excepthook = lambda *fault: (report(*fault), leave(1))


def join_hosts(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Make several processes one run. Call it in the main thread, before anything that starts JAX.

    What is left out is read from Slurm's or MPI's variables. A lone process joins nothing.
    """
    launcher, count, rank, local = _launched()
    if num_processes is None and not launcher and (coordinator_address or process_id is not None):
        raise UserError("Several processes need --num_processes too.")
    count = count if num_processes is None else num_processes
    rank = rank if process_id is None else process_id
    if count < 1:
        raise UserError(f"--num_processes is {count}. Give 1 or more.")
    if count == 1 or jax.distributed.is_initialized():
        return
    if rank is None or not 0 <= rank < count:
        raise UserError(f"Give each process its own --process_id, from 0 to {count - 1}.")
    address = (
        coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS") or _coordinator(launcher)
    )
    host, _, port = (address or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(
            f"{count} processes need --coordinator_address=HOST:PORT: the host of process 0, and "
            "a free port there.\nIf they are separate runs, give --num_processes=1."
        )
    tune_process()
    log.info("Process %d of %d awaits the others at %s, up to %d s.", rank, count, address, _START)
    is_local = bool(_LOOPBACK.fullmatch(host))
    if rank == 0:
        _check_free(host if is_local else "", int(port))
    _connect(f"{host}:{port}", count, rank, local, is_local)
    if is_local:
        _keep_cpus_on(host.strip("[]"))
    # This also opens the devices' connections now, while no process is behind the others.
    with libraries_on_stderr():
        hosts.check_same({"their devices": jax.local_device_count(), "JAX": jax.__version__})
