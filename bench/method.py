"""One rank of the benchmark for a library that Python calls, by the method of README.md."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from model import Case, Effort
from numpy.typing import NDArray

PERIOD = 4099
MAX_WARM_UP, MAX_ITERATIONS = 50, 10_000

Array = NDArray[Any]


class Library(Protocol):
    """A job that this rank has joined."""

    rank: int
    size: int

    def encode(self, values: Array) -> Array:
        """Turns f32 into the type that is reduced."""

    def bind(self, collective: str, given: Array, result: Array) -> Callable[[], object]:
        """The call to time. A collective that can work in place does so, in `result`."""

    def maximum(self, values: list[float]) -> list[float]:
        """The greatest of all ranks' values."""

    def close(self) -> None:
        """Leaves the job."""


def _fill(block: Array, period: Array) -> None:
    whole = len(block) // PERIOD * PERIOD
    block[:whole].reshape(-1, PERIOD)[:] = period
    block[whole:] = period[: len(block) - whole]


def _matches(block: Array, period: Array) -> bool:
    whole = len(block) // PERIOD * PERIOD
    tail_matches = np.array_equal(block[whole:], period[: len(block) - whole])
    return tail_matches and bool((block[:whole].reshape(-1, PERIOD) == period).all())


class Test:
    """One case's buffers, and what they should hold in each iteration."""

    def __init__(self, library: Library, case: Case) -> None:
        self.library, self.collective = library, case.collective
        self.iteration, self.wrong = 0, False
        # Whole numbers so small that even bf16 sums them exactly, in any order.
        values = np.random.default_rng(1).integers(0, 8, PERIOD).astype(np.float32)
        sums = np.sum([np.roll(values, -31 * giver) for giver in range(library.size)], axis=0)
        self.values, self.sums = (library.encode(np.tile(one, 2)) for one in (values, sums))

        n = library.size
        blocks = {"allgather": (1, n), "reduce-scatter": (n, 1), "all-to-all": (n, n)}
        given, result = blocks.get(case.collective, (0, 1))
        count = max(case.size // 4 // max(given, result), min(case.size, 1))
        self.given = np.zeros((given, count), self.values.dtype)
        self.result = np.zeros((result, count), self.values.dtype)
        self.call = library.bind(case.collective, self.given.ravel(), self.result.ravel())
        self.barrier = library.bind("barrier", self.given.ravel(), self.result.ravel())

    def _period(self, source: Array, giver: int, block: int) -> Array:
        return source[(self.iteration + 31 * giver + 1009 * block) % PERIOD :][:PERIOD]

    def _prepare(self) -> None:
        rank = self.library.rank
        if self.collective != "broadcast" or rank == 0:
            for index, block in enumerate(self.given if len(self.given) else self.result):
                _fill(block, self._period(self.values, rank, index))

    def _verify(self) -> None:
        rank = self.library.rank
        if self.collective != "reduce" or rank == 0:
            source = self.sums if "reduce" in self.collective else self.values
            mine = rank if self.collective in ("reduce-scatter", "all-to-all") else 0
            for giver, block in enumerate(self.result):
                self.wrong |= not _matches(block, self._period(source, giver, mine))

    def iterate(self, count: int) -> tuple[list[float], float]:
        """Gives the slowest rank's time for each of `count` calls, and for a whole iteration."""
        times = []
        start = time.perf_counter()
        for _ in range(count):
            self._prepare()
            self.barrier()
            before = time.perf_counter()
            self.call()
            times.append(time.perf_counter() - before)
            self.barrier()
            self._verify()
            self.iteration += 1
        *times, cost = self.library.maximum([*times, (time.perf_counter() - start) / count])
        return times, cost


def run(library: Library, cases: list[Case], effort: Effort) -> None:
    """Measures each case. Rank 0 prints one JSON object for each."""
    for case in cases:
        test = Test(library, case)
        _, cost = test.iterate(1)
        if cost < effort.seconds:
            _, cost = test.iterate(min(max(int(effort.seconds / 5 / cost), 1), MAX_WARM_UP))
        count = min(max(int(effort.seconds / cost), effort.min_iterations), MAX_ITERATIONS)
        times, _ = test.iterate(count)
        verified = library.maximum([float(test.wrong)]) == [0]
        if library.rank == 0:
            line = {"median_us": statistics.median(times) * 1e6, "iterations": count}
            print(json.dumps({**line, "verified": verified}), flush=True)
    library.close()
