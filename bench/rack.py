"""Keeps an `aggswitch lab` open, and runs one contender after another on its hosts."""

import ctypes
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from model import Line, Setup

TIMEOUT_SECONDS = 120
# It ends with its parent.
BUSY_LOOP = "setpriv --pdeathsig KILL sh -c 'while :; do :; done' >/dev/null 2>&1"


class RunError(Exception):
    """A rack or a contender failed."""


@dataclass(frozen=True)
class Place:
    """A rank's place, known by the shell that `lab` started there."""

    pid: int

    def namespace(self, kind: str) -> str:
        """The path of one of its namespaces."""
        return f"/proc/{self.pid}/ns/{kind}"

    def enter(self) -> None:
        """Moves this process, which must have one thread, to its host and its environment."""
        variables = Path(f"/proc/{self.pid}/environ").read_bytes().split(b"\0")
        os.environb.clear()
        os.environb.update(variable.partition(b"=")[::2] for variable in variables if variable)
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net", "mnt"):
            if not os.path.samefile(self.namespace(kind), f"/proc/self/ns/{kind}"):
                with open(self.namespace(kind), "rb") as namespace:
                    if libc.setns(namespace.fileno(), 0) != 0:
                        raise OSError(ctypes.get_errno(), f"cannot enter a {kind} namespace")


@dataclass(frozen=True)
class Rack:
    """A running rack."""

    setup: Setup
    ranks: list[Place]

    def wrapper(self) -> list[str]:
        """What a launcher must put before a rank's command, to start it as `run` would."""
        busy = ["sh", "-c", f'{BUSY_LOOP} & exec "$@"', "sh"]
        return ["setsid", "--wait"] * self.setup.setsid + busy * self.setup.busy

    def run(self, rank: Callable[[], object], is_launcher: bool = False) -> list[Line]:
        """Calls `rank` for every rank, or once if it launches them, and gives the JSON printed.

        Each call is in a fork of this process, so PyTorch is imported only once.
        """
        fork = multiprocessing.get_context("fork")

        def settled() -> None:
            if self.setup.setsid:
                os.setsid()
            if self.setup.busy:
                subprocess.Popen(f"exec {BUSY_LOOP}", shell=True)
            rank()

        places, work = (self.ranks[:1], rank) if is_launcher else (self.ranks, settled)
        with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as errors:
            processes = [
                fork.Process(target=_be_rank, args=(place, work, output, errors))
                for place in places
            ]
            for process in processes:
                process.start()
            failure = _wait(processes)
            output.seek(0)
            errors.seek(0)
            if failure:
                raise RunError(f"{failure}\n{errors.read()[-2000:]}")
            return [json.loads(line) for line in output if line.startswith("{")]


def _be_rank(place: Place, rank: Callable[[], object], output: IO[str], errors: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    place.enter()
    rank()


def _wait(processes: list[multiprocessing.context.ForkProcess]) -> str:
    """Waits for all to end, or ends them at the first failure and says what it was."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while time.monotonic() < deadline:
            statuses = [process.exitcode for process in processes]
            for rank, status in enumerate(statuses):
                if status:
                    return f"rank {rank} ended with status {status}"
            if None not in statuses:
                return ""
            # A process's sentinel does not outlive `exec`, so there is nothing to wait on.
            time.sleep(0.05)
        return f"no result in {TIMEOUT_SECONDS} s"
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


@contextmanager
def open_rack(aggswitch: Path, setup: Setup) -> Iterator[Rack]:
    """Builds the rack. Leaving it ends everything that still runs there."""
    command = [str(aggswitch), "lab", f"--workers={setup.hosts}", f"--mtu={setup.mtu}"]
    command += [f"--loss={setup.loss}"]
    command += [f"--ranks-per-host={setup.ranks_per_host}"] * (setup.ranks_per_host > 1)
    command += [f"--switches={setup.switches}" if setup.switches else "--no-switch"]
    for flag, rate in (("rate", setup.rate), ("switch-rate", setup.switch_rate)):
        command += [f"--{flag}={rate}mbit"] if rate else []
    command += ["--", "sh", "-c", "echo $RANK $$; sleep infinity; exit"]
    environment = {"AGGSWITCH_LOG": "warn", **os.environ}
    if setup.socket_buffer:
        environment["AGGSWITCH_SOCKET_BUFFER"] = str(setup.socket_buffer)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as lab:
        assert lab.stdout
        try:
            lines = [lab.stdout.readline().split() for _ in range(setup.workers)]
            if not all(lines):
                raise RunError("the lab did not start")
            shells = sorted((int(rank), int(pid)) for rank, pid in lines)
            yield Rack(setup, [Place(pid) for _, pid in shells])
        finally:
            lab.terminate()
