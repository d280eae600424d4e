"""Times a DDP step beside Gloo's: under torchrun on one host, or on an `aggswitch lab`.

The contenders train the same model, taking turns. Its backward pass computes while earlier buckets
are reduced. A step's time is the slowest rank's, from a barrier to the end of the optimizer's update.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import Any

WIDTH, LAYERS = 1024, 12
# Each rank in a group of its own, which is the most that any backend could give.
ALONE = "no communication"


def be_a_rank(batch: int, rounds: int, steps: int) -> None:
    """Trains with each contender. Rank 0 prints the figures."""
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel

    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo")
    groups: dict[str, Any] = {"Gloo": dist.group.WORLD}
    if "AGGSWITCH" in os.environ:
        groups["switch on the bridge"] = dist.new_group(backend="aggswitch")
        del os.environ["AGGSWITCH"]
    groups["default settings"] = dist.new_group(backend="aggswitch")
    groups[ALONE] = dist.new_subgroups(1)[0]

    trainers = {}
    for name, group in groups.items():
        torch.manual_seed(0)
        layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        trainers[name] = model, torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randn(batch, WIDTH)
    losses = {}

    def step(name: str) -> float:
        model, optimizer = trainers[name]
        dist.barrier()
        began = time.perf_counter()
        optimizer.zero_grad()
        losses[name] = nn.functional.mse_loss(model(inputs), inputs)
        torch.autograd.backward(losses[name])
        optimizer.step()
        seconds = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    # DDP settles on its buckets in the first two steps.
    for name in [*groups] * 2:
        step(name)
    times: dict[str, list[float]] = {name: [] for name in groups}
    for name in [*groups] * rounds:
        times[name] += [step(name) for _ in range(steps)]
    for name in losses.keys() - {ALONE}:
        torch.testing.assert_close(losses[name], losses["Gloo"])

    if dist.get_rank() == 0:
        size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        print(f"{size:.1f} MiB of gradients; medians of {rounds * steps} steps")
        for name, each in times.items():
            median, gloo = statistics.median(each), statistics.median(times["Gloo"])
            print(
                f"{name:<22}{1e3 * median:7.1f} ms  {gloo / median:.2f} times as fast as Gloo"
                f"  (steps from {1e3 * min(each):.0f} to {1e3 * max(each):.0f} ms)"
            )
    dist.destroy_process_group()


def main() -> int:
    """Runs this program again as each rank."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4, help="one is this machine")
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--rate", default="500mbit", help="of each host's link")
    parser.add_argument("--batch", type=int, default=128, help="rows that a rank computes on")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a turn")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        be_a_rank(arguments.batch, arguments.rounds, arguments.steps)
        return 0
    rank, each = [__file__, "--as-rank", *sys.argv[1:]], arguments.ranks_per_host
    if arguments.hosts == 1:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return subprocess.call([sys.executable, "-m", *torchrun, f"--nproc-per-node={each}", *rank])
    lab = ["aggswitch", "lab", f"--workers={arguments.hosts}", f"--ranks-per-host={each}"]
    lab += [f"--rate={arguments.rate}", "--", sys.executable]
    return subprocess.call([sys.executable, "-m", *lab, *rank])


if __name__ == "__main__":
    sys.exit(main())
