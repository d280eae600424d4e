"""What is measured, and what comes of it."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

KIB, MIB = 1 << 10, 1 << 20

# What a contender prints for a case.
Line = dict[str, Any]

# The contenders that set the pace. Gloo's bf16 is shown too, but it reduces another type.
PEERS = ("Open MPI", "Gloo")


def format_size(size: int) -> str:
    """Writes a number of bytes exactly, in the largest unit that divides it."""
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def format_time(microseconds: float) -> str:
    """Writes a time to three figures."""
    for unit, name in ((1e6, "s"), (1e3, "ms")):
        if microseconds >= 0.9995 * unit:
            return f"{microseconds / unit:.3g} {name}"
    return f"{microseconds:.3g} µs"


def format_ratio(ratio: float | None) -> str:
    """Rounds down, so that a miss never reads as its target."""
    return "-" if ratio is None else f"{math.floor(ratio * 100) / 100:.2f}x"


@dataclass(frozen=True)
class Setup:
    """A rack. Rates are in Mbit/s, and 0 is unlimited."""

    workers: int = 8
    mtu: int = 9000
    rate: int = 0
    loss: float = 0
    switches: int = 1
    switch_rate: int = 0
    socket_buffer: int = 0
    ranks_per_host: int = 1
    # Whether each rank has a busy loop beside it, and whether it has a session of its own.
    busy: bool = False
    setsid: bool = False

    @property
    def hosts(self) -> int:
        """How many hosts the workers are on."""
        return self.workers // self.ranks_per_host

    def __str__(self) -> str:
        switches = "1 switch" if self.switches == 1 else f"{self.switches} switches"
        hosts = "1 host" if self.hosts == 1 else f"{self.hosts} hosts"
        parts = [
            f"{self.workers} workers" + (f" on {hosts}" if self.ranks_per_host > 1 else ""),
            self.mtu != 9000 and f"MTU {self.mtu:,}",
            self.rate and f"{self.rate} Mbit/s",
            self.loss and f"{self.loss * 100:g}% loss",
            not self.switches and "embedded shards",
            self.switch_rate and f"{switches} at {self.switch_rate} Mbit/s",
            self.socket_buffer and f"{format_size(self.socket_buffer)} buffers",
            self.busy and "busy cores",
            self.setsid and "setsid",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class Case:
    """A collective on f32. As in nccl-tests, the size is that of a rank's larger buffer."""

    size: int
    collective: str = "allreduce"

    def __str__(self) -> str:
        if self.collective == "barrier":
            return self.collective
        return f"{self.collective} {format_size(self.size)}"


@dataclass(frozen=True)
class Effort:
    """How long one case is timed in one round."""

    seconds: float
    min_iterations: int


@dataclass
class Result:
    """One contender's times for one case: the median of each round."""

    suite: str
    setup: Setup
    case: Case
    contender: str
    rounds_us: list[float] = field(default_factory=list)
    algorithm: str = ""
    error: str = ""

    @property
    def time(self) -> float | None:
        """The median of the rounds, in microseconds, unless one of them failed or was wrong."""
        return None if self.error or not self.rounds_us else statistics.median(self.rounds_us)


Row = dict[str, Result]
Table = dict[tuple[Setup, Case], Row]


def rows(results: list[Result], suite: str) -> Table:
    """A suite's results, by setup and case and then by contender."""
    table: Table = {}
    for result in results:
        if result.suite == suite:
            table.setdefault((result.setup, result.case), {})[result.contender] = result
    return table


def speed_up(row: Row, contender: str) -> float | None:
    """How many times as fast as the best peer a contender is. A failed peer leaves it unknown."""
    times = [row[name].time for name in PEERS if name in row]
    time = row[contender].time
    return min(filter(None, times)) / time if time and times and all(times) else None
