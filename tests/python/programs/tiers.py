"""One of two ranks on one of two hosts: a sum is folded host by host, in every subgroup."""

import torch
import torch.distributed as dist

dist.init_process_group("aggswitch")
rank = dist.get_rank()
rows = torch.randn(4, 400_000, generator=torch.Generator().manual_seed(0))
for hosts in [[[0, 1], [2, 3]], [[2, 3]], [[1], [3]], [[0], [2, 3]]]:
    ranks = [each for host in hosts for each in host]
    group = dist.new_group(ranks)
    if rank in ranks:
        wanted = sum(sum(rows[host]) for host in hosts)
        # However it is cut.
        whole, parts = rows[rank].clone(), rows[rank].clone()
        works = [dist.all_reduce(part, group=group, async_op=True) for part in parts.split(33_333)]
        dist.all_reduce(whole, group=group)
        assert all(work.wait() for work in works) and whole.equal(wanted) and parts.equal(wanted)
dist.barrier()
print("right\n", end="")
