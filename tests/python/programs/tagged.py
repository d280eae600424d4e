"""One rank of a launch, which sums the launch's tag and checks that no other's is in the sum.

    tagged.py TAG FOLDER [RANK:FILE ...]

It makes the file TAG.RANK as it joins. A rank that is named first waits for that file.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import aggswitch

tag, folder = int(sys.argv[1]), Path(sys.argv[2])
rank = next(filter(None, map(os.environ.get, ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])))
(folder / f"{tag}.{rank}.up").touch()
for waiter, name in (order.split(":") for order in sys.argv[3:]):
    if waiter == rank:
        while not (folder / name).exists():
            time.sleep(0.05)
        time.sleep(0.5)
(folder / f"{tag}.{rank}").touch()
with aggswitch.Group(timeout=30) as group:
    total = group.allreduce(np.array([tag]))[0]
assert total == tag * group.workers, f"launch {tag} got {total}"
print(f"{tag} is right\n", end="")
