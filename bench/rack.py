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
from typing import IO, Any

from model import Setup

TIMEOUT_SECONDS = 120


class RunError(Exception):
    """A rack or a contender failed."""


@dataclass(frozen=True)
class Host:
    """A host, known by the shell that `lab` started on it."""

    pid: int

    def namespace(self, kind: str) -> str:
        """The path of one of its namespaces."""
        return f"/proc/{self.pid}/ns/{kind}"

    def enter(self) -> None:
        """Moves this process, which must have one thread, to the host and its environment."""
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
    hosts: list[Host]

    def run(self, rank: Callable[[], object], hosts: int | None = None) -> list[dict[str, Any]]:
        """Calls `rank` on every host, or on the first `hosts`, and gives the JSON that is printed.

        Each call is in a fork of this process, so PyTorch is imported only once.
        """
        fork = multiprocessing.get_context("fork")
        with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as errors:
            processes = [
                fork.Process(target=_be_rank, args=(host, rank, output, errors))
                for host in self.hosts[:hosts]
            ]
            for process in processes:
                process.start()
            failure = _wait(processes)
            output.seek(0)
            errors.seek(0)
            if failure:
                raise RunError(f"{failure}\n{errors.read()[-2000:]}")
            return [json.loads(line) for line in output if line.startswith("{")]


def _be_rank(host: Host, rank: Callable[[], object], output: IO[str], errors: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    host.enter()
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
    command = [str(aggswitch), "lab", f"--workers={setup.workers}", f"--mtu={setup.mtu}"]
    command += [f"--loss={setup.loss}"]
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
            yield Rack(setup, [Host(pid) for _, pid in shells])
        finally:
            lab.terminate()
