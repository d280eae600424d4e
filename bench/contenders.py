"""How each contender is started."""

import itertools
import os
import subprocess
import uuid
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from model import MIB, Case, Effort, Setup
from rack import Rack

Line = dict[str, Any]


class Contender(Protocol):
    """A library, with its settings."""

    def measure(self, rack: Rack, cases: list[Case], effort: Effort) -> list[Line]:
        """Gives `median_us` and `verified` for each case."""


@dataclass
class Native:
    """`aggswitch bench`, which uses the Rust API."""

    program: Path
    flags: list[str]

    def measure(self, rack: Rack, cases: list[Case], effort: Effort) -> list[Line]:
        """Runs one job for each collective."""
        lines = []
        for collective, group in itertools.groupby(cases, lambda case: case.collective):
            command = [str(self.program), "bench", collective, "--json", *self.flags]
            command += ["--sizes", ",".join(str(case.size) for case in group)]
            command += [f"--time={effort.seconds}", f"--min-iterations={effort.min_iterations}"]
            command += [f"--job={uuid.uuid4()}"]
            lines += rack.run(partial(os.execv, self.program, command))
        return lines


@dataclass
class InPython:
    """A library that is called from Python."""

    library: str
    bf16: bool = False

    def measure(self, rack: Rack, cases: list[Case], effort: Effort) -> list[Line]:
        """Runs one job."""
        # Not at the top, so that drawing plots needs neither NumPy nor PyTorch.
        import libraries
        import method

        join = libraries.load(self.library, self.bf16)
        return rack.run(lambda: method.run(join(), cases, effort))


# The algorithms of Open MPI's tuned component, by their numbers, but for those that take only
# two ranks.
ALGORITHMS = {
    "allreduce": "linear reduce+bcast recursive-doubling ring segmented-ring rabenseifner",
    "reduce": "linear chain pipeline binary binomial in-order-binary rabenseifner",
    "broadcast": "linear chain pipeline split-binary binary binomial knomial scatter-allgather "
    "scatter-ring",
    "allgather": "linear bruck recursive-doubling ring neighbor",
    "reduce-scatter": "linear recursive-doubling recursive-halving butterfly",
    "all-to-all": "linear pairwise bruck linear-sync",
    "barrier": "linear double-ring recursive-doubling bruck - tree",
}

MCA = {
    "pml": "ob1",
    "btl": "tcp,self",
    "btl_tcp_if_include": "eth0",
    "coll": "tuned,basic,libnbc",
    "coll_tuned_use_dynamic_rules": "1",
    "mpi_yield_when_idle": "1",
}


def _algorithms(case: Case) -> dict[int, str]:
    names = ["default", *ALGORITHMS[case.collective].split()]
    return {number: name for number, name in enumerate(names) if name != "-"}


@dataclass
class OpenMpi:
    """Open MPI over TCP, with the fastest of its algorithms for each case."""

    build: Path
    best: dict[tuple[Setup, Case], int] = field(default_factory=dict)

    def measure(self, rack: Rack, cases: list[Case], effort: Effort) -> list[Line]:
        """Runs one job, after a survey of the algorithms for any case that is new."""
        if new := [case for case in cases if (rack.setup, case) not in self.best]:
            self._survey(rack, new, Effort(effort.seconds / 4, 1))
        trials = [(case, self.best[rack.setup, case]) for case in cases]
        lines = self._run(rack, trials, effort)
        return [
            {**line, "algorithm": _algorithms(case)[number]}
            for line, (case, number) in zip(lines, trials, strict=True)
        ]

    def _survey(self, rack: Rack, cases: list[Case], effort: Effort) -> None:
        """Tries every algorithm up to 1 MiB. Above that, the default and the three best there."""
        proxy = {case: Case(min(case.size, MIB), case.collective) for case in cases}
        everything = {case: list(_algorithms(case)) for case in proxy.values()}
        ranking = self._rank(rack, everything, effort)
        finalists = {c: sorted({0, *ranking[proxy[c]][:3]}) for c in cases if c not in ranking}
        ranking |= self._rank(rack, finalists, effort)
        self.best |= {(rack.setup, case): ranking[case][0] for case in cases}

    def _rank(
        self, rack: Rack, candidates: dict[Case, list[int]], effort: Effort
    ) -> dict[Case, list[int]]:
        trials = [(case, number) for case, numbers in candidates.items() for number in numbers]
        lines = self._run(rack, trials, effort) if trials else []
        times = {trial: line["median_us"] for trial, line in zip(trials, lines, strict=True)}
        fastest_first = sorted(trials, key=times.__getitem__)
        return {case: [n for c, n in fastest_first if c == case] for case in candidates}

    def _run(self, rack: Rack, trials: list[tuple[Case, int]], effort: Effort) -> list[Line]:
        program = self.build / "mpi"
        if not program.exists():
            source = Path(__file__).with_name("mpi.c")
            subprocess.run(["mpicc", "-O2", "-Wall", "-o", program, source], check=True)
        arguments = [str(program), str(effort.seconds), str(effort.min_iterations)]
        for case, number in trials:
            arguments += [case.collective, str(case.size), str(number)]
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        for name, value in MCA.items():
            command += ["--mca", name, value]
        for host in rack.hosts:
            command += ["-n", "1", "nsenter", f"--net={host.namespace('net')}", *arguments, ":"]

        def launch() -> None:
            # One mpirun on the first host starts every rank, so they must find it by the bridge.
            os.environ.update(
                PMIX_MCA_ptl_tcp_remote_connections="1", PMIX_MCA_ptl_tcp_if_include="eth0"
            )
            os.environ["TMPDIR"] = str(self.build)
            os.execvp(command[0], command[:-1])

        return rack.run(launch, hosts=1)


def contenders(aggswitch: Path, build: Path) -> dict[str, Contender]:
    """Every contender, by the name that the suites and tables use."""
    return {
        "UDP": Native(aggswitch, ["--transport=udp"]),
        "RoCE": Native(aggswitch, ["--transport=roce"]),
        "UDP, bf16 wire": Native(aggswitch, ["--transport=udp", "--wire=bf16"]),
        "Python": InPython("numpy"),
        "PyTorch": InPython("aggswitch"),
        "Open MPI": OpenMpi(build),
        "Gloo": InPython("gloo"),
        "Gloo, bf16": InPython("gloo", bf16=True),
    }
