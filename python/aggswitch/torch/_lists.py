"""PyTorch's collectives on lists of tensors and on uneven splits, in terms of a group's.

Where there are two ways to run one, every rank must take the same. So each choice rests on sizes
that all ranks know.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .._errors import MismatchError
from .._group import Group, Op, Wire
from .._native import in_default_float_mode
from ._courier import Courier


def allgather(group: Group, outputs: list[Tensor], tensor: Tensor) -> None:
    """Fills `outputs[r]` with rank r's `tensor`. They may differ in size."""
    _check(group, outputs, tensor)
    if _are_even(outputs):
        _unpack(group.allgather(tensor), outputs)
        return
    _unpack(tensor, [outputs[group.rank]])
    for root, output in enumerate(outputs):
        group.broadcast(output, root=root)


def reduce_scatter(group: Group, output: Tensor, tensors: list[Tensor], op: Op, wire: Wire) -> None:
    """Fills `output` with the reduction of all ranks' `tensors[rank]`. They may differ in size."""
    _check(group, tensors, output)
    packed = _pack(tensors)
    if _are_even(tensors):
        group.reduce_scatter(packed, op, out=output, wire=wire)
        return
    parts = packed.split_with_sizes(_sizes(tensors))
    for root, part in enumerate(parts):
        group.reduce(part, op, root=root, wire=wire)
    _unpack(parts[group.rank], [output])


def all_to_all(
    group: Group, courier: Courier, outputs: list[Tensor], tensors: list[Tensor]
) -> None:
    """Sends `tensors[r]` to rank r, and fills `outputs[r]` from it."""
    _check(group, outputs, outputs[group.rank])
    _check(group, tensors, outputs[group.rank])
    packed = _pack(tensors)
    received = packed.new_empty(sum(_sizes(outputs)))
    all_to_all_single(group, courier, received, packed, _sizes(outputs), _sizes(tensors))
    _unpack(received, outputs)


def all_to_all_single(
    group: Group,
    courier: Courier,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    splits: Sequence[int],
) -> None:
    """An all-to-all of the first axis, split as given, or evenly. Uneven ones go to `courier`."""
    if output.dtype != tensor.dtype:
        raise TypeError(f"the input holds {tensor.dtype}, and the output {output.dtype}")
    sent, awaited = _bytes(group, tensor, splits), _bytes(group, output, output_splits)
    # A rank whose own splits are even cannot tell whether the others' are, so they all say.
    least, most = min(*sent, *awaited), max(*sent, *awaited)
    sizes = [[*pair, least, most] for pair in zip(sent, awaited, strict=True)]
    theirs = group.all_to_all(torch.tensor(sizes, device="cpu")).tolist()
    for rank, (coming, expected, _, _) in enumerate(theirs):
        if (coming, expected) != (awaited[rank], sent[rank]):
            message = (
                f"ranks disagree in an all-to-all: rank {group.rank} sends {sent[rank]} bytes and "
                f"expects {awaited[rank]}, and rank {rank} sends {coming} and expects {expected}"
            )
            _disagree(group, message)
    if all(row[2] == row[3] == most for row in theirs):
        group.all_to_all(tensor, out=output)
        return
    received = torch.empty(sum(awaited), dtype=torch.uint8, device="cpu")
    parts = _as_bytes(tensor).split_with_sizes(sent), received.split_with_sizes(awaited)
    courier.swap(*(dict(enumerate(side)) for side in parts))
    _unpack(received.view(output.dtype), [output])


def gather(
    group: Group, courier: Courier, outputs: list[Tensor], tensor: Tensor, root: int
) -> None:
    """Fills the root's `outputs[r]` with rank r's `tensor`, through `courier`."""
    own = _as_bytes(tensor)
    if group.rank == root:
        _check(group, outputs, tensor, must_be_even=True)
    _agree(group, tensor, root)
    received = [torch.empty_like(own) for _ in outputs]
    courier.swap({root: own}, dict(enumerate(received)))
    for part, output in zip(received, outputs, strict=True):
        _unpack(part.view(output.dtype), [output])


def scatter(
    group: Group, courier: Courier, output: Tensor, tensors: list[Tensor], root: int
) -> None:
    """Fills rank r's `output` with the root's `tensors[r]`, through `courier`."""
    if group.rank == root:
        _check(group, tensors, output, must_be_even=True)
    _agree(group, output, root)
    received = torch.empty(output.nbytes, dtype=torch.uint8, device="cpu")
    courier.swap(dict(enumerate(map(_as_bytes, tensors))), {root: received})
    _unpack(received.view(output.dtype), [output])


def allreduce_sparse(group: Group, tensor: Tensor, op: Op) -> None:
    """Replaces a sparse `tensor` with the sum of all ranks'."""
    if op != "sum":
        raise ValueError(f"sparse tensors can only be summed, and have no {op}")
    own = in_default_float_mode(lambda: tensor.detach().cpu().coalesce())
    form = [own.sparse_dim(), *own.shape]
    rows = group.allgather(torch.tensor([own._nnz(), *form], device="cpu")).tolist()
    if other := next((row[1:] for row in rows if row[1:] != form), None):
        _disagree(group, f"ranks disagree on a sparse tensor's dimensions: {form} and {other}")
    indices = [own.indices().new_empty(own.sparse_dim(), row[0]) for row in rows]
    values = [own.values().new_empty(row[0], *own.values().shape[1:]) for row in rows]
    allgather(group, indices, own.indices())
    allgather(group, values, own.values())
    parts = torch.cat(indices, 1), torch.cat(values)
    total = torch.sparse_coo_tensor(*parts, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(in_default_float_mode(total.coalesce))


def _disagree(group: Group, message: str) -> NoReturn:
    group.abort(message)
    raise MismatchError(message)


def _agree(group: Group, tensor: Tensor, root: int) -> None:
    """Gloo would hang or abort on ranks that differ, and is slow to notice one that has died."""
    calls = group.allgather(torch.tensor([tensor.nbytes, root], device="cpu")).tolist()
    for rank, call in enumerate(calls):
        if call != calls[0]:
            message = "ranks disagree: " + " and ".join(
                f"rank {r} has {calls[r][0]} bytes for root {calls[r][1]}" for r in (0, rank)
            )
            _disagree(group, message)


def _check(group: Group, tensors: list[Tensor], own: Tensor, must_be_even: bool = False) -> None:
    if len(tensors) != group.workers:
        raise ValueError(f"expected a list of {group.workers} tensors, not {len(tensors)}")
    if other := {tensor.dtype for tensor in tensors} - {own.dtype}:
        raise TypeError(f"expected tensors of {own.dtype}, not {other.pop()}")
    if (size := tensors[group.rank].numel()) != own.numel():
        raise ValueError(f"this rank's tensor has {own.numel()} elements, and the list's {size}")
    if must_be_even and not _are_even(tensors):
        raise ValueError(f"expected tensors of one size, not {_sizes(tensors)}")


def _bytes(group: Group, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    rows = tensor.shape[0] if tensor.dim() else 1
    parts = splits or [rows // group.workers] * group.workers
    if len(parts) != group.workers or sum(parts) != rows or min(parts) < 0:
        how = f"as {list(splits)}" if splits else "evenly"
        raise ValueError(f"{rows} rows cannot be split {how} among {group.workers} ranks")
    row = math.prod(tensor.shape[1:]) * tensor.element_size()
    return [part * row for part in parts]


def _sizes(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _are_even(tensors: list[Tensor]) -> bool:
    return len(set(_sizes(tensors))) == 1


def _as_bytes(tensor: Tensor) -> Tensor:
    plain = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
    _unpack(tensor, [plain.view(tensor.dtype)])
    return plain


def _pack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unpack(packed: Tensor, outputs: list[Tensor]) -> None:
    with torch.inference_mode():
        parts = packed.reshape(-1).split_with_sizes(_sizes(outputs))
        for part, output in zip(parts, outputs, strict=True):
            output.data.copy_(part.view(output.shape))
