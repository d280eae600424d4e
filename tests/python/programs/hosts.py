"""One host of a rack: runs large collectives and a send, and prints the shards that it used."""

import os

import torch
import torch.distributed as dist

# Gloo is to find its address as a shard does.
del os.environ["GLOO_SOCKET_IFNAME"]
dist.init_process_group("aggswitch")
rank, size = dist.get_rank(), dist.get_world_size()

rows = torch.randn(size, 400_000, generator=torch.Generator().manual_seed(0))
dist.all_reduce(total := rows[rank].clone())
assert total.equal(sum(rows))
dist.all_to_all_single(shares := torch.empty(400_000), rows[rank])
assert shares.equal(rows.view(size, size, -1)[:, rank].reshape(-1))
if rank == 1:
    dist.send(rows[1], 2)
elif rank == 2:
    dist.recv(total, 1)
    assert total.equal(rows[1])
print(dist.group.WORLD._meeting.switches + "\n", end="")
