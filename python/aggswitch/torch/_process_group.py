"""A `torch.distributed` process group whose collectives go through a switch."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, Store

from .. import _exit
from .._group import Group, Op, Wire, counted
from .._native import Meeting
from . import _lists
from ._courier import Courier, make_gloo, offer
from ._rendezvous import Exchange, master
from ._work import DONE, Work

_OPS: dict[int, Op] = {
    dist.ReduceOp.SUM.value: "sum",
    dist.ReduceOp.AVG.value: "avg",
    dist.ReduceOp.PRODUCT.value: "prod",
    dist.ReduceOp.MIN.value: "min",
    dist.ReduceOp.MAX.value: "max",
    dist.ReduceOp.BAND.value: "and",
    dist.ReduceOp.BOR.value: "or",
    dist.ReduceOp.BXOR.value: "xor",
}


@dataclass(frozen=True)
class Options:
    """The `pg_options` of `init_process_group` and `new_group`.

    Attributes:
        wire: How sums and averages of float32 travel. `"bf16"` and `"f16"` round them, for half the
            bytes. By default, what `AGGSWITCH_WIRE` says, or `"exact"`.
    """

    wire: Wire | None = None


def _collective(method: Callable[..., Work]) -> Any:
    """Leaves a method only its full form, with options last.

    The base class's binding turns short forms, such as `allreduce(tensor)`, into that one.
    """

    @functools.wraps(method)
    def call(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        if "opts" in kwargs or (args and hasattr(args[-1], "asyncOp")):
            return method(self, *args, **kwargs)
        return getattr(dist.ProcessGroup, method.__name__)(self, *args, **kwargs)

    return counted(call)


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("aggswitch")` and `new_group` make."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        options: Options | None = None,
    ) -> None:
        super().__init__(rank, size)
        self._wire = _wire(options)
        self._timeout = timeout.total_seconds()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        exchange = Exchange(store, rank, size, timeout, offer())
        self._meeting = meeting = Meeting(rank, size, master(store), exchange)
        self._courier = Courier(meeting, store, rank, exchange.notes, timeout)
        # PyTorch keeps a group's name in a backend, and asks one about devices.
        self._backend = _name_holder(rank, size, timeout)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._backend)
        # Last, so that no rank goes on, and perhaps ends the store, while another still reads it.
        self._group = Group.__new__(Group)
        try:
            self._group._adopt(meeting.join(self._timeout))
        except BaseException:
            self._courier.close()
            raise
        _exit.leave_at_exit(self, self._timeout)

    def getBackendName(self) -> str:
        return "aggswitch"

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout.total_seconds())
        self._timeout = timeout.total_seconds()
        self._courier.timeout = timeout

    def shutdown(self) -> None:
        self._close(False)

    def abort(self) -> None:
        self._group.abort("its process group was aborted")
        self.shutdown()

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, op = _only(tensors), _op(opts)
        if tensor.is_sparse:
            # It gives the tensor new contents, which an alias of it would not pass on.
            run = functools.partial(_lists.allreduce_sparse, tensor=tensor, op=op)
            return self._launch(opts, tensors, run)
        wire = self._wire_for(tensor, op)
        return self._launch(opts, tensors, _run, "allreduce", tensor, None, op, wire)

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        op = _op(opts)
        calls = [("allreduce", t, None, op, self._wire_for(t, op)) for t in tensors]
        return self._launch(opts, tensors, _run_each, calls)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, op, root = _only(tensors), _op(opts), opts.rootRank
        call = ("reduce", tensor, None, op, self._wire_for(tensor, op), root, root == self.rank())
        return self._launch(opts, tensors, _run, *call)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        root = opts.rootRank
        call = ("broadcast", _only(tensors), None, "sum", "exact", root, root != self.rank())
        return self._launch(opts, tensors, _run, *call)

    @_collective
    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        return self._launch(opts, outputs[0], _lists.allgather, _only(outputs), _only(tensors))

    @_collective
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
        def run(group: Group, outputs: list[list[Tensor]], tensors: list[Tensor]) -> None:
            for index, tensor in enumerate(tensors):
                _lists.allgather(group, [row[index] for row in outputs], tensor)

        return self._launch(opts, [t for row in outputs for t in row], run, outputs, tensors)

    @_collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._launch(opts, [output], _run, "allgather", tensor, output)

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        calls = [("allgather", *pair) for pair in zip(tensors, outputs, strict=True)]
        return self._launch(opts, outputs, _run_each, calls)

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        op, output = _op(opts), _only(outputs)
        wire = self._wire_for(output, op)
        return self._launch(opts, outputs, _lists.reduce_scatter, output, _only(tensors), op, wire)

    @_collective
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return cast(Work, self.reduce_scatter_single_coalesced([output], [tensor], opts))

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        op, pairs = _op(opts), zip(tensors, outputs, strict=True)
        calls = [("reduce-scatter", t, output, op, self._wire_for(t, op)) for t, output in pairs]
        return self._launch(opts, outputs, _run_each, calls)

    @_collective
    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        return self._launch(opts, outputs, _lists.all_to_all, self._courier, outputs, tensors)

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        splits: list[int],
        opts: Any,
    ) -> Work:
        both = [[int(split) for split in side] for side in (output_splits, splits)]
        run = _lists.all_to_all_single
        return self._launch(opts, [output], run, self._courier, output, tensor, *both)

    @_collective
    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        filled, tensor = _only(outputs) if outputs else [], _only(tensors)
        return self._launch(
            opts, filled, _lists.gather, self._courier, filled, tensor, opts.rootRank
        )

    @_collective
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        outputs = [list(output.view(self.size(), tensor.numel()))] if is_root else []
        return cast(Work, self.gather(outputs, [tensor], opts))

    @_collective
    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        output, parts = _only(outputs), _only(tensors) if tensors else []
        return self._launch(
            opts, outputs, _lists.scatter, self._courier, output, parts, opts.rootRank
        )

    @_collective
    def barrier(self, opts: Any) -> Work:
        # It is negative when unset.
        if opts.timeout <= timedelta():
            return self._launch(opts, [], _run, "barrier", bytearray(), None)
        return self._launch(opts, [], lambda _: self.monitored_barrier(opts.timeout))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with its own timeout. Every rank that waits is told all the ranks that are late."""
        self._group.set_timeout(timeout.total_seconds() if timeout else self._timeout)
        self._group.barrier()
        self._group.set_timeout(self._timeout)

    # The names that these had before.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._courier.send(_only(tensors), dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._courier.receive(_only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._courier.receive(_only(tensors), None, tag)

    def _count(self, error: BaseException) -> None:
        self._group._count(error)

    def _wire_for(self, tensor: Tensor, op: Op) -> Wire:
        if self._wire != "exact" and tensor.dtype is torch.float32 and op in ("sum", "avg"):
            return self._wire
        return "exact"

    def _launch(
        self, opts: Any, outputs: list[Tensor], run: Callable[..., object], *args: Any
    ) -> Work:
        """Calls `run(group, *args)`: now and on this thread, or in its turn on the group's."""
        group = self._group
        if not opts.asyncOp:
            run(group, *args)
            return DONE
        # The caller may change its lists, or point its tensors elsewhere, before the turn comes.
        seen: list[Tensor] = []
        args = _alias(args, seen)
        task: Callable[[], Any] = functools.partial(run, group, *args)
        rehearse = (lambda stand_in: run(stand_in, *args)) if run in (_run, _run_each) else None
        if device := next((t.device for t in (*seen, *outputs) if t.is_cuda), None):
            ready = torch.cuda.current_stream(device).record_event()
            task = functools.partial(self._on_side_stream, device, ready, task)
        return Work(list(outputs), group._start(task, rehearse, self._fail))

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, ValueError | TypeError):
            self._count(error)
        else:
            self._group._give_up(error)

    def _on_side_stream(self, device: torch.device, ready: Any, task: Callable[[], None]) -> None:
        """Stages after the kernels that made the input, and beside those queued since.

        The copies have ended when this returns, so any stream may then use or free the tensors.
        """
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream = self._streams[device]
        with torch.cuda.device(device), torch.cuda.stream(stream):
            stream.wait_event(ready)
            try:
                task()
            finally:
                stream.synchronize()

    def _close(self, has_failed: bool) -> None:
        self._group._close(has_failed)
        self._courier.close()


def _run(group: Group, *call: Any) -> None:
    group._run(*call)


def _run_each(group: Group, calls: list[Any]) -> None:
    for call in calls:
        group._run(*call)


def _wire(options: object) -> Wire:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"pg_options must be aggswitch.torch.Options, not {type(options).__name__}")
    variable = os.environ.get("AGGSWITCH_WIRE", "").strip().lower()
    wire = (options and options.wire) or variable or "exact"
    if wire not in get_args(Wire):
        raise ValueError(f"the wire format {wire!r} is not one of {', '.join(get_args(Wire))}")
    return cast(Wire, wire)


class _Backend(torch._C._distributed_c10d.Backend):
    def getBackendName(self) -> str:
        return "aggswitch"


def _name_holder(rank: int, size: int, timeout: timedelta) -> Any:
    try:
        return _Backend(rank, size)
    except TypeError:  # An older PyTorch lets Python make no backend of its own.
        return make_gloo("127.0.0.1", HashStore(), 0, 1, timeout)


def _op(opts: Any) -> Op:
    kind = opts.reduceOp.op
    if (op := _OPS.get(kind.value)) is None:
        raise ValueError(f"aggswitch does not support ReduceOp.{kind.name}")
    return op


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"expected one tensor for each rank, not {len(items)}")
    return items[0]


def _alias(item: Any, seen: list[Tensor]) -> Any:
    """New lists of new tensors over the same memory, each of which is added to `seen`."""
    if isinstance(item, list | tuple):
        return [_alias(inner, seen) for inner in item]
    if not isinstance(item, Tensor):
        return item
    seen.append(item.detach())
    return seen[-1]
