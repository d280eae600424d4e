"""What a PyTorch group costs to make, and how well its async calls fill a link, beside Gloo.

torchrun --standalone --nproc-per-node 2 bench/groups.py cost
aggswitch lab --workers 4 --rate 500mbit -- python bench/groups.py async
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

BACKENDS = ["aggswitch", "gloo"]


def new_group(backend: str) -> Any:
    return dist.new_group(backend=backend)


def median_ms(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        dist.barrier()
        began = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)


def cost(backend: str) -> str:
    """A new group with one allreduce: the median of 100, and the mean of what each keeps."""

    def kept() -> list[int]:
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    before = kept()
    ms = median_ms(lambda: dist.all_reduce(torch.ones(1), group=new_group(backend)), 100)
    descriptors, threads = ((now - then) / 100 for then, now in zip(before, kept(), strict=True))
    return f"{ms:.2f} ms, {descriptors:.1f} descriptors, {threads:.1f} threads"


def in_a_row(backend: str) -> str:
    """64 async allreduces of 64 KiB, and one of the same 4 MiB."""
    group, values = new_group(backend), torch.zeros(64, 16 << 10)

    def many() -> None:
        works: list[Any] = [dist.all_reduce(row, group=group, async_op=True) for row in values]
        for work in works:
            work.wait()

    parts, whole = median_ms(many, 15), median_ms(lambda: dist.all_reduce(values, group=group), 15)
    return f"{parts:.1f} ms for 64, {whole:.1f} ms for one: {parts / whole:.2f}"


if __name__ == "__main__":
    dist.init_process_group("aggswitch")
    for backend in BACKENDS:
        row = {"cost": cost, "async": in_a_row}[sys.argv[1]](backend)
        if dist.get_rank() == 0:
            print(f"{backend:10}{row}")
    dist.destroy_process_group()
