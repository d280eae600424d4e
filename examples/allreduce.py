"""Sums a NumPy array over all ranks, and then averages one while it computes.

aggswitch lab --workers 4 -- python examples/allreduce.py
"""

import numpy as np

import aggswitch

with aggswitch.Group() as group:
    values = np.full(1 << 20, group.rank, dtype=np.float32)
    group.allreduce(values)

    gradients = np.full(1 << 20, group.rank, dtype=np.float32)
    pending = group.start(group.allreduce, gradients, "avg")
    total = values.mean()
    print(f"rank {group.rank}: the ranks add up to {total:g} and average {pending.result()[0]:g}")
