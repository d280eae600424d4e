"""The libraries that Python calls: Gloo and aggswitch through PyTorch, and aggswitch on NumPy."""

import importlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from method import Array, Library


class Torch:
    """A `torch.distributed` backend."""

    def __init__(self, backend: str, bf16: bool) -> None:
        torch.set_num_threads(1)  # as torchrun does
        dist.init_process_group(backend)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    def encode(self, values: Array) -> Array:
        """NumPy has no bf16, so that is kept as its bits."""
        if self.dtype == torch.float32:
            return values
        return (values.view(np.uint32) >> 16).astype(np.int16)

    def bind(self, collective: str, given: Array, result: Array) -> Callable[[], object]:
        """The call to time."""
        source, target = (torch.from_numpy(array).view(self.dtype) for array in (given, result))
        calls: dict[str, Callable[[], object]] = {
            "allreduce": partial(dist.all_reduce, target),
            "reduce": partial(dist.reduce, target, 0),
            "broadcast": partial(dist.broadcast, target, 0),
            "allgather": partial(dist.all_gather_into_tensor, target, source),
            "reduce-scatter": partial(dist.reduce_scatter_tensor, target, source),
            "all-to-all": partial(dist.all_to_all_single, target, source),
            "barrier": dist.barrier,
        }
        return calls[collective]

    def maximum(self, values: list[float]) -> list[float]:
        """The greatest of all ranks' values."""
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def close(self) -> None:
        """Leaves the job."""
        dist.barrier()
        dist.destroy_process_group()


class NumPy:
    """aggswitch's own Python interface."""

    def __init__(self) -> None:
        import aggswitch

        self.group = aggswitch.Group()
        self.rank, self.size = self.group.rank, self.group.workers

    def encode(self, values: Array) -> Array:
        """It reduces f32."""
        return values

    def bind(self, collective: str, given: Array, result: Array) -> Callable[[], object]:
        """The call to time."""
        group = self.group
        calls: dict[str, Callable[[], object]] = {
            "allreduce": partial(group.allreduce, result),
            "reduce": partial(group.reduce, result),
            "broadcast": partial(group.broadcast, result),
            "allgather": partial(group.allgather, given, out=result),
            "reduce-scatter": partial(group.reduce_scatter, given, out=result),
            "all-to-all": partial(group.all_to_all, given, out=result),
            "barrier": group.barrier,
        }
        return calls[collective]

    def maximum(self, values: list[float]) -> list[float]:
        """The greatest of all ranks' values."""
        return [float(value) for value in self.group.allreduce(np.array(values), "max")]

    def close(self) -> None:
        """Leaves the job."""
        self.group.close()


def load(name: str, bf16: bool) -> Callable[[], Library]:
    """Imports a library once for all ranks, and gives the function with which one joins a job."""
    if name != "gloo":
        importlib.import_module("aggswitch.torch")
    return NumPy if name == "numpy" else partial(Torch, name, bf16)
