"""A `torch.distributed` process group whose collectives go through a switch."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, cast, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from .. import _exit
from .._errors import Error, PeerError, SwitchError
from .._group import Group, Op, Wire, counted
from .._native import Member, in_default_float_mode
from . import _lists
from ._rendezvous import Meeting, meet
from ._work import DONE, StagedReceive, Work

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
_UNUSED_TAG = 2**31 - 1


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
        self._meeting = meeting = meet(store, rank, size, timeout)
        self._gloo = in_default_float_mode(lambda: _make_gloo(meeting, rank, size, timeout))
        # PyTorch keeps a group's name in a backend, and asks one about devices.
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._gloo)
        if meeting.shard is not None:
            _exit.keep_shard(meeting.shard, self._timeout)
        # Last, so that no rank goes on, and perhaps ends the store, while another still reads it.
        try:
            switches, transport = (
                (",".join(meeting.owners), "udp") if meeting.owners else (None, None)
            )
            credentials = (meeting.token, meeting.secret)
            member = Member(
                switches, meeting.job, rank, size, transport, *credentials, self._timeout, True
            )
            self._group = Group.__new__(Group)
            self._group._adopt(member)
        except BaseException:
            self._retire_shard()
            raise
        _exit.leave_at_exit(self)

    def getBackendName(self) -> str:
        return "aggswitch"

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout.total_seconds())
        self._timeout = timeout.total_seconds()
        self._gloo._set_default_timeout(timeout)

    def shutdown(self) -> None:
        self._close(False)

    def abort(self) -> None:
        self._group.abort("its process group was aborted")
        self.shutdown()

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, op = _only(tensors), _op(opts)
        if tensor.is_sparse:
            # Gloo gives the tensor new contents, which an alias of it would not pass on.
            run = functools.partial(self._allreduce_sparse, tensor, opts.reduceOp.op)
            return self._launch(opts, tensors, run)
        wire = self._wire_for(tensor, op)
        return self._launch(opts, tensors, self._group._run, "allreduce", tensor, None, op, wire)

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        op = _op(opts)

        def run(tensors: list[Tensor]) -> None:
            for tensor in tensors:
                self._group.allreduce(tensor, op, wire=self._wire_for(tensor, op))

        return self._launch(opts, tensors, run, tensors)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        op, root = _op(opts), opts.rootRank

        def run(tensor: Tensor) -> None:
            self._group.reduce(tensor, op, root=root, wire=self._wire_for(tensor, op))

        return self._launch(opts, tensors, run, _only(tensors))

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        run = functools.partial(self._group.broadcast, root=opts.rootRank)
        return self._launch(opts, tensors, run, _only(tensors))

    @_collective
    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        run = functools.partial(_lists.allgather, self._group)
        return self._launch(opts, outputs[0], run, _only(outputs), _only(tensors))

    @_collective
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
        def run(outputs: list[list[Tensor]], tensors: list[Tensor]) -> None:
            for index, tensor in enumerate(tensors):
                _lists.allgather(self._group, [row[index] for row in outputs], tensor)

        return self._launch(opts, [t for row in outputs for t in row], run, outputs, tensors)

    @_collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return cast(Work, self.all_gather_single_coalesced([output], [tensor], opts))

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        def run(outputs: list[Tensor], tensors: list[Tensor]) -> None:
            for output, tensor in zip(outputs, tensors, strict=True):
                self._group.allgather(tensor, out=output)

        return self._launch(opts, outputs, run, outputs, tensors)

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        op, output = _op(opts), _only(outputs)
        wire = self._wire_for(output, op)
        run = functools.partial(_lists.reduce_scatter, self._group, op=op, wire=wire)
        return self._launch(opts, outputs, run, output, _only(tensors))

    @_collective
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return cast(Work, self.reduce_scatter_single_coalesced([output], [tensor], opts))

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        op = _op(opts)

        def run(outputs: list[Tensor], tensors: list[Tensor]) -> None:
            for output, tensor in zip(outputs, tensors, strict=True):
                self._group.reduce_scatter(tensor, op, out=output, wire=self._wire_for(tensor, op))

        return self._launch(opts, outputs, run, outputs, tensors)

    @_collective
    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        run = functools.partial(_lists.all_to_all, self._group, self._gloo)
        return self._launch(opts, outputs, run, outputs, tensors)

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        splits: list[int],
        opts: Any,
    ) -> Work:
        run = functools.partial(
            _lists.all_to_all_single,
            self._group,
            self._gloo,
            output_splits=[int(split) for split in output_splits],
            splits=[int(split) for split in splits],
        )
        return self._launch(opts, [output], run, output, tensor)

    @_collective
    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        filled = _only(outputs) if outputs else []
        run = functools.partial(_lists.gather, self._group, self._gloo, root=opts.rootRank)
        return self._launch(opts, filled, run, filled, _only(tensors))

    @_collective
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        outputs = [list(output.view(self.size(), tensor.numel()))] if is_root else []
        return cast(Work, self.gather(outputs, [tensor], opts))

    @_collective
    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        run = functools.partial(_lists.scatter, self._group, self._gloo, root=opts.rootRank)
        return self._launch(opts, outputs, run, _only(outputs), _only(tensors) if tensors else [])

    @_collective
    def barrier(self, opts: Any) -> Work:
        # It is negative when unset.
        seconds = opts.timeout.total_seconds()
        if seconds <= 0:
            return self._launch(opts, [], self._group.barrier)

        def run() -> None:
            self._group.set_timeout(seconds)
            self._group.barrier()
            self._group.set_timeout(self._timeout)

        return self._launch(opts, [], run)

    # The names that these had before.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        staged = _only(tensors).detach().resolve_conj().resolve_neg().cpu().contiguous()
        return cast(dist.Work, self._gloo.send([staged], dstRank, tag))

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return _receive(_only(tensors), lambda into: self._gloo.recv([into], srcRank, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return _receive(_only(tensors), lambda into: self._gloo.recv_anysource([into], tag))

    def _count(self, error: BaseException) -> None:
        self._group._count(error)

    def _allreduce_sparse(self, tensor: Tensor, op: object) -> None:
        self._group.barrier()
        self._gloo.allreduce([tensor], op).wait()

    def _wire_for(self, tensor: Tensor, op: Op) -> Wire:
        if self._wire != "exact" and tensor.dtype is torch.float32 and op in ("sum", "avg"):
            return self._wire
        return "exact"

    def _launch(
        self, opts: Any, outputs: list[Tensor], run: Callable[..., object], *args: Any
    ) -> Work:
        """Calls `run(*args)`: now and on this thread, or in its turn on the group's."""
        if not opts.asyncOp:
            self._attempt(run, args)
            return DONE
        # The caller may change its lists, or point its tensors elsewhere, before the turn comes.
        seen: list[Tensor] = []
        task = functools.partial(self._attempt_in_turn, run, _alias(list(args), seen))
        if device := next((t.device for t in (*seen, *outputs) if t.is_cuda), None):
            ready = torch.cuda.current_stream(device).record_event()
            task = functools.partial(self._on_side_stream, device, ready, task)
        return Work(list(outputs), self._group._background.start(task))

    def _attempt(self, run: Callable[..., object], args: Any) -> None:
        try:
            run(*args)
        except (SwitchError, PeerError) as error:
            self._blame(error)

    def _attempt_in_turn(self, run: Callable[..., object], args: Any) -> None:
        try:
            self._attempt(run, args)
        except (ValueError, TypeError) as error:
            self._count(error)
            error._is_harmless = True  # type: ignore[union-attr]
            raise

    def _blame(self, error: Error) -> NoReturn:
        """Raises `error`, or if it is the loss of an embedded shard, the loss of the shard's rank."""
        for address in re.findall(r"[\d.]+:\d+", str(error)):
            if (rank := self._meeting.owners.get(address)) not in (None, self.rank()):
                message = f"rank {rank} is gone, and with it its shard: {error}"
                raise PeerError(message, rank) from None
        raise error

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
        self._retire_shard()

    def _retire_shard(self) -> None:
        shard, self._meeting.shard = self._meeting.shard, None
        if shard is None or not _exit.retire_shard(shard):
            return
        # The process will stay for its peers, so none must be left waiting for it in Gloo. That has
        # no call to hang up, but closes all its connections when a receive times out.
        for peer in set(range(self.size())) - {self.rank()}:
            with contextlib.suppress(RuntimeError):
                work = self._gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


def _wire(options: object) -> Wire:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"pg_options must be aggswitch.torch.Options, not {type(options).__name__}")
    variable = os.environ.get("AGGSWITCH_WIRE", "").strip().lower()
    wire = (options and options.wire) or variable or "exact"
    if wire not in get_args(Wire):
        raise ValueError(f"the wire format {wire!r} is not one of {', '.join(get_args(Wire))}")
    return cast(Wire, wire)


def _make_gloo(meeting: Meeting, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    store = PrefixStore("gloo", meeting.store)
    if meeting.address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, size, timeout)
    # By itself Gloo takes the address of the host's name, which the others often cannot reach.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=meeting.address)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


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


def _receive(tensor: Tensor, post: Callable[[Tensor], dist.Work]) -> dist.Work:
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()):
        return post(tensor)
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return StagedReceive(post(staged), staged, tensor)
