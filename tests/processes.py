"""Real processes, which talk over loopback alone."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

from tests.references import ROOT


class Process(subprocess.Popen):
    """The command line, or `program`, on so many CPU devices."""

    def __init__(
        self, *arguments, devices=1, program=(sys.executable, ROOT / "main.py"), **variables
    ):
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        chosen = dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=devices, PYTHONPATH=ROOT) | variables
        super().__init__(
            [*map(str, (*program, *arguments))],
            env=os.environ | {name: str(value) for name, value in chosen.items()},
            stdout=self._files[0],
            stderr=self._files[1],
        )

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)
        for file in self._files:
            file.close()

    def result(self, timeout=300):
        """Its exit status, standard output and standard error."""
        return self.wait(timeout), *self.said()

    def said(self):
        return [os.pread(file.fileno(), 2**24, 0).decode() for file in self._files]

    def succeed(self):
        status, out, errors = self.result()
        assert status == 0, errors
        return out, errors

    def until(self, has_come):
        deadline = time.monotonic() + 300
        while not has_come():
            assert self.poll() is None, self.result()
            assert time.monotonic() < deadline
            time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_slurm(rank, port):
    """What `srun` sets."""
    step = dict(JOB_ID=1, STEP_NODELIST="127.0.0.1", NTASKS=2, PROCID=rank, LOCALID=rank)
    return [], {f"SLURM_{name}": x for name, x in step.items()} | {"JAX_COORDINATOR_PORT": port}


def as_mpi(rank, port):
    """What Open MPI 5 sets, which does not tell where process 0 is."""
    world = dict(SIZE=2, RANK=rank, LOCAL_RANK=rank)
    variables = {f"OMPI_COMM_WORLD_{name}": x for name, x in world.items()}
    return [f"--coordinator_address=127.0.0.1:{port}"], variables


def by_flags(rank, port):
    where = f"--coordinator_address=127.0.0.1:{port}"
    return [where, "--num_processes=2", f"--process_id={rank}"], {}


@contextlib.contextmanager
def pair(*arguments, launcher=by_flags, own=((), ()), devices=2, **variables):
    """Two processes of one run, each with its `own` arguments too."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Process(*arguments, *own[rank], *more, devices=devices, **variables, **launched)
            )
            for rank in range(2)
            for more, launched in [launcher(rank, port)]
        ]
