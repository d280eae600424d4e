"""Trains a small model with DistributedDataParallel. One word differs from a Gloo or NCCL script.

torchrun --nproc-per-node 4 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("aggswitch")

torch.manual_seed(0)
truth = torch.randn(32, 1)
model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

torch.manual_seed(1 + dist.get_rank())
for step in range(41):
    inputs = torch.randn(64, 32)
    loss = nn.functional.mse_loss(model(inputs), inputs @ truth)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if step % 10 == 0:
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean:.4f}")

dist.destroy_process_group()
