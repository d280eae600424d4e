"""Transposes a matrix whose rows are spread over the ranks, with one all-to-all.

aggswitch lab --workers 4 -- python examples/all_to_all.py
"""

import numpy as np

import aggswitch

ROWS = 64

with aggswitch.Group() as group:
    size = ROWS * group.workers
    matrix = np.arange(size * size).reshape(size, size)
    own = slice(ROWS * group.rank, ROWS * (group.rank + 1))

    # Share r of the first axis goes to rank r: here, that rank's columns of this rank's rows.
    tiles = group.all_to_all(matrix[own].T)
    transposed = np.hstack(np.split(tiles, group.workers))

    assert np.array_equal(transposed, matrix.T[own])
    print(f"rank {group.rank}: holds rows {own.start} to {own.stop - 1} of the transpose")
