"""Measures the time that Python adds to an allreduce, over the same call from Rust.

A job of one rank has no waiting for others to hide it in. The rank and a loopback switch each get a
core, and the interfaces take turns. Rust's time is that of the package's own `aggswitch bench`, so
all run the same compiled code, by the method of README.md.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from libraries import Torch
from method import Array, Library, Test
from model import Case

import aggswitch

# Each size, with the timed calls in a round.
SIZES = {1 << 10: 2000, 16 << 20: 20}


class NumPy:
    """`aggswitch.Group`, on arrays."""

    def __init__(self) -> None:
        self.group = aggswitch.Group(job="python")
        self.rank, self.size = self.group.rank, self.group.workers

    def encode(self, values: Array) -> Array:
        """The values are reduced as they are."""
        return values

    def bind(self, collective: str, given: Array, result: Array) -> Callable[[], object]:
        """The call to time."""
        if collective == "barrier":
            return self.group.barrier
        return partial(self.group.allreduce, result)

    def maximum(self, values: list[float]) -> list[float]:
        """There is no other rank."""
        return values

    def close(self) -> None:
        """Leaves the job."""
        self.group.close()


def in_rust(size: int, calls: int) -> float:
    """The median microseconds of a call."""
    command = [sys.executable, "-m", "aggswitch", "bench", "allreduce", "--json", "--job=rust"]
    command += [f"--sizes={size}", "--time=100ms", f"--min-iterations={calls}"]
    row = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(row["median_us"])


def in_python(library: Library, size: int, calls: int) -> float:
    """The median microseconds of a call."""
    test = Test(library, Case(size))
    test.iterate(calls // 10)
    times, _ = test.iterate(calls)
    if test.wrong:
        raise SystemExit("an allreduce gave a wrong result")
    return statistics.median(times) * 1e6


def main() -> None:
    """Prints a line for each size and interface."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each interface")
    rounds = parser.parse_args().rounds

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])
    switch = aggswitch.Switch()
    os.sched_setaffinity(0, cores[:1])
    os.environ.update(AGGSWITCH=switch.address, AGGSWITCH_TRANSPORT="udp", RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    libraries: dict[str, Library] = {"NumPy": NumPy(), "PyTorch": Torch("aggswitch", bf16=False)}
    interfaces = {"Rust": in_rust} | {k: partial(in_python, v) for k, v in libraries.items()}

    print(f"Medians of {rounds} rounds; PyTorch {torch.__version__}, {dist.get_backend()} backend")
    for size, calls in SIZES.items():
        turns = [{k: run(size, calls) for k, run in interfaces.items()} for _ in range(rounds)]
        rust = statistics.median(turn["Rust"] for turn in turns)
        print(f"{size:>9} bytes  Rust    {rust:9.1f} us")
        for name in libraries:
            each = sorted(turn[name] - turn["Rust"] for turn in turns)
            added = statistics.median(each)
            print(
                f"{size:>9} bytes  {name:<8}{added:+9.1f} us  {added / rust:+7.1%}"
                f"  (rounds from {each[0]:+.1f} to {each[-1]:+.1f} us)"
            )
    for library in libraries.values():
        library.close()


if __name__ == "__main__":
    main()
