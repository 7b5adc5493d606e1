"""A race: jaxdet and a peer take turns at one job, so that a busy machine slows both."""

import contextlib
import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]
_MOST_ROUNDS = 101


class Entrant(NamedTuple):
    """One way to do a job."""

    python: str
    job: str  # `module.function`, within this package.
    arguments: Mapping[str, Any]
    way: str = ""  # What sets it apart from its side's other ways.
    environment: Mapping[str, str] = {}


class Race(NamedTuple):
    group: str
    title: str
    ours: Entrant
    peers: Sequence[Entrant]  # The fastest of them runs the race.
    check: Callable[[Any, Any], Any]  # Raises unless the two results agree.
    target: float | None = None  # For the ratio of speeds, on two cores.
    flops: Entrant | None = None  # Its result is the job's arithmetic.
    peak: float = 0.0  # The device's FLOP/s at this precision.


class Side(NamedTuple):
    name: str
    seconds: list[float]  # Of each round.
    compiling: float  # By how many seconds the first call was slower.
    memory: int  # At its peak, in bytes. The least of any of the side's ways.


class Result(NamedTuple):
    group: str
    title: str
    ours: Side
    peer: Side
    target: float | None
    share_of_peak: float | None = None

    def ratios(self) -> np.ndarray:
        """The quartiles, over the rounds, of our speed divided by the peer's."""
        return np.percentile(np.divide(self.peer.seconds, self.ours.seconds), [25, 50, 75])


class Mismatch(NamedTuple):
    """A race that was not timed, since its sides gave different results."""

    group: str
    title: str
    cause: str


class Worker:
    """An entrant's process. It starts on its first call at once, beside any others."""

    def __init__(self, entrant: Entrant) -> None:
        module, function = f"{__package__}.{entrant.job}".rsplit(".", 1)
        arguments = json.dumps(entrant.arguments, default=str)
        self.entrant, self.answers = entrant, list[dict[str, Any]]()
        self._process = subprocess.Popen(
            [entrant.python, "-m", f"{__package__}.serving", module, function, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | entrant.environment,
        )
        print(file=self._process.stdin, flush=True)

    def first(self) -> dict[str, Any]:
        return self.answers[0] if self.answers else self._read()

    def call(self) -> float:
        time.sleep(0.03)  # The other side's threads spin for a while after their work.
        print(file=self._process.stdin, flush=True)
        return self._read()["seconds"]

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        python, job = self.entrant[:2]
        if not (line := self._process.stdout.readline()):
            advice = " It needs experiments/benchmarks/requirements.txt." * ("peers." in job)
            raise SystemExit(f"{job} failed under {python}.{advice}")
        self.answers.append(json.loads(line))
        return self.answers[-1]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def result_of(entrant: Entrant) -> Any:
    """Of a job that runs once."""
    with contextlib.closing(Worker(entrant)) as worker:
        return worker.first()["result"]


def run(races: Sequence[Race], seconds: float, is_crowded: bool) -> Iterator[Result | Mismatch]:
    """Each race lasts about `seconds`, and at least three rounds.

    With `is_crowded`, all their processes compile at once. Timing always has the machine to itself.
    """
    with contextlib.ExitStack() as stack:

        def started(entrant: Entrant) -> Worker:
            worker = stack.enter_context(contextlib.closing(Worker(entrant)))
            if not is_crowded:
                worker.first()
            return worker

        fields = [[*map(started, (race.ours, *race.peers))] for race in races]
        jobs = {str(race.flops): race.flops for race in races if race.flops}  # Races share them.
        counters = {key: started(job) for key, job in jobs.items()}
        for worker in itertools.chain(counters.values(), *fields):
            worker.first()
        for race, (ours, *peers) in zip(races, fields, strict=True):
            try:
                for peer in peers:
                    race.check(ours.first()["result"], peer.first()["result"])
            except AssertionError as error:
                yield Mismatch(race.group, race.title, f"{peer.entrant.way}: {error}")
                continue
            result = _timed(race, ours, peers, seconds)
            if race.flops:
                rate = counters[str(race.flops)].first()["result"] / np.median(result.ours.seconds)
                result = result._replace(share_of_peak=rate / race.peak)
            yield result


def _turns(workers: Sequence[Worker], seconds: float, least: int) -> np.ndarray:
    """`[workers, rounds]` of seconds."""
    rounds, deadline = list[list[float]](), time.monotonic() + seconds
    while len(rounds) < least or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
        rounds.append([worker.call() for worker in workers])
    return np.transpose(rounds)


def _timed(race: Race, ours: Worker, peers: Sequence[Worker], seconds: float) -> Result:
    """Heats pick the peer's way, by its best time, so that a slow moment rules none out."""
    peer = peers[_turns(peers, seconds, 2).min(1).argmin()] if peers[1:] else peers[0]
    own, theirs = _turns([ours, peer], seconds, 3).tolist()
    sides = _side(ours, own, [ours]), _side(peer, theirs, peers)
    return Result(race.group, race.title, *sides, race.target)


def _side(worker: Worker, seconds: list[float], ways: Sequence[Worker]) -> Side:
    first = worker.first()
    name = ", ".join(filter(None, [first["version"], worker.entrant.way]))
    memory = min(way.answers[-1]["memory"] for way in ways)
    return Side(name, seconds, max(0.0, first["seconds"] - float(np.median(seconds))), memory)
