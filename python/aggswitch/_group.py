"""One rank of a job: collectives on arrays, tensors and buffers."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, ParamSpec, Self, TypeAlias, TypeVar, cast

from . import _exit
from ._arrays import WIRE_TYPES, Memory, NeedsCopy, empty, expose, fix_size
from ._errors import Error
from ._native import Member
from ._started import Started

Op: TypeAlias = Literal["sum", "avg", "prod", "min", "max", "and", "or", "xor"]
Wire: TypeAlias = Literal["exact", "f16", "bf16"]
_Arguments: TypeAlias = tuple[str, str, str, str, int, Memory, Memory | None]

A = TypeVar("A")
P = ParamSpec("P")

# On bytes that are 0 or 1, these are the logical operations. A sum would wrap at 256.
_LOGICAL = {
    "sum": "max",
    "max": "max",
    "or": "max",
    "prod": "min",
    "min": "min",
    "and": "min",
    "xor": "xor",
}
_COLLECTIVES = {
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
}
_COMPLEX_PARTS = {"complex32": "f16", "complex64": "f32", "complex128": "f64"}


def counted(method: Callable[P, A]) -> Callable[P, A]:
    """Has a collective that raises count as a call, so that the next is not paired with it."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> A:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            cast("Group", args[0])._count(error)
            raise

    return call


class Group:
    """One rank of a job. Making it joins the job, and returns when all ranks have.

    Every rank must make the same calls in the same order. A call gives the exact result, the same on
    every rank and in every run, or raises. What is not given here comes from the launcher's variables
    and the `AGGSWITCH` ones.

    Args:
        switch: `HOST[:PORT][=WEIGHT]`, or several between commas, to stripe over.
        job: The job's name.
        rank: This worker's rank, from 0.
        workers: How many workers the job has.
        transport: `"udp"`, `"roce"` or `"verbs"`.
        token: The switches' token.
        secret: What keeps strangers out of the job.
        timeout: The seconds to wait for a rank that is alive, in the join and in each collective.
    """

    def __init__(
        self,
        switch: str | None = None,
        *,
        job: str | None = None,
        rank: int | None = None,
        workers: int | None = None,
        transport: str | None = None,
        token: str | None = None,
        secret: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._adopt(Member(switch, job, rank, workers, transport, token, secret, timeout))

    def _adopt(self, member: Member) -> None:
        self._member = member
        self._latest: Callable[[], Future[Any] | None] = lambda: None
        _exit.leave_at_exit(self)

    @property
    def rank(self) -> int:
        """This worker's rank."""
        return self._member.rank

    @property
    def workers(self) -> int:
        """How many workers the job has."""
        return self._member.workers

    @counted
    def allreduce(
        self, data: A, op: Op = "sum", *, out: A | None = None, wire: Wire = "exact"
    ) -> A:
        """Replaces `data`, or fills `out`, with the reduction of all ranks' `data`, and returns it."""
        self._run("allreduce", data, out, op, wire)
        return data if out is None else out

    @counted
    def reduce(self, data: A, op: Op = "sum", *, root: int = 0, wire: Wire = "exact") -> A:
        """Replaces `data` on the rank `root` with the reduction of all ranks' `data`."""
        self._run("reduce", data, None, op, wire, root, root == self.rank)
        return data

    @counted
    def broadcast(self, data: A, *, root: int = 0) -> A:
        """Replaces `data` on every rank with that of the rank `root`."""
        self._run("broadcast", data, None, "sum", "exact", root, root != self.rank)
        return data

    @counted
    def allgather(self, data: A, *, out: A | None = None) -> A:
        """Gives all ranks' `data` in rank order: in `out`, or along a new first axis."""
        if out is None:
            out = empty(data, lambda shape: (self.workers, *shape))
        self._run("allgather", data, out)
        return out

    @counted
    def reduce_scatter(
        self, data: A, op: Op = "sum", *, out: A | None = None, wire: Wire = "exact"
    ) -> A:
        """Reduces all ranks' `data`, and gives this rank's share of the first axis."""
        if out is None:
            out = empty(data, self._share)
        self._run("reduce-scatter", data, out, op, wire)
        return out

    @counted
    def all_to_all(self, data: A, *, out: A | None = None) -> A:
        """Sends share r of the first axis to rank r, and gives the shares that came, in rank order."""
        if out is None:
            out = empty(data, lambda shape: self._share(shape) and shape)
        self._run("all-to-all", data, out)
        return out

    @counted
    def barrier(self) -> None:
        """Returns when every rank has called it."""
        self._run("barrier", bytearray(), None)

    def start(self, work: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Calls `work` on the group's own thread, after all that was started before.

        `group.start(group.allreduce, gradients)` overlaps a collective with computation. A blocking
        call waits for started work first, so collectives keep the program's order. Work that raises
        ends the job.
        """
        for argument in (*args, *kwargs.values()):
            fix_size(argument)
        rehearse = None
        if (
            getattr(work, "__self__", None) is self
            and getattr(work, "__name__", "") in _COLLECTIVES
        ):

            def rehearse(group: Group) -> Any:
                return getattr(group, work.__name__)(*args, **kwargs)

        return self._start(functools.partial(work, *args, **kwargs), rehearse, self._give_up)

    def set_timeout(self, seconds: float) -> None:
        """Changes how long later collectives wait for a rank that is alive."""
        self._member.set_timeout(seconds)

    def abort(self, reason: str = "aborted") -> None:
        """Ends the job for every rank, from any thread."""
        self._member.abort(reason)

    def close(self) -> None:
        """Waits for started work, and leaves the job. So does the end of the process."""
        self._close(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error is not None)

    def __repr__(self) -> str:
        return f"<aggswitch.Group: rank {self.rank} of {self.workers}>"

    def _count(self, error: BaseException) -> None:
        """Counts the call that raised `error`, unless a layer below has."""
        if not isinstance(error, Error) and not getattr(error, "_is_counted", False):
            error._is_counted = True  # type: ignore[attr-defined]
            self._member.refuse()

    def _start(
        self,
        work: Callable[[], A],
        rehearse: "Callable[[Group], A] | None",
        on_failure: Callable[[BaseException], None],
    ) -> Future[A]:
        """Starts `work`. If `rehearse` does the same with any group, and that is one collective on
        memory that needs no copy, it may be in flight beside its neighbours."""
        future: Started[A] = Started(self._member, on_failure)
        is_submitted = False
        if rehearse is not None:
            # Whatever is wrong will be raised in its turn.
            with contextlib.suppress(NeedsCopy, ValueError, TypeError):
                result = rehearse(rehearsal := _Rehearsal(self._member))
                [arguments] = rehearsal.calls
                is_submitted = self._member.submit(arguments, functools.partial(future.end, result))
        if not is_submitted:
            self._member.start(functools.partial(future.run, work))
        self._latest = weakref.ref(future)
        return future

    def _give_up(self, error: BaseException) -> None:
        # The calls that failed work did not make would pair later ones with the wrong ones.
        self.abort(f"started work raised {type(error).__name__}: {error}")

    def _close(self, has_failed: bool) -> None:
        if has_failed and (latest := self._latest()) is not None and not latest.done():
            self.abort("it raised an exception with collectives unfinished")
        self._member.leave()

    def _share(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape or shape[0] % self.workers:
            raise ValueError(
                f"the first axis of shape {shape} cannot be shared evenly among {self.workers} ranks"
            )
        return (shape[0] // self.workers, *shape[1:])

    def _run(self, *call: Any) -> None:
        # Before any copy is made, since started work may be writing what is copied.
        self._member.wait()
        arguments, write_back = _prepare(True, *call)
        self._member.run(arguments)
        if write_back is not None:
            write_back()


class _Rehearsal(Group):
    """Notes the calls that a group would make."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self.calls: list[_Arguments] = []

    def _run(self, *call: Any) -> None:
        self.calls.append(_prepare(False, *call)[0])

    def _count(self, error: BaseException) -> None:
        pass


def _prepare(
    may_copy: bool,
    collective: str,
    data: Any,
    out: Any,
    op: str = "sum",
    wire: str = "exact",
    root: int = 0,
    has_result: bool = True,
) -> tuple[_Arguments, Callable[[], object] | None]:
    """A call as the native module takes it, and what then writes its result back from a copy."""
    source, name, write_back = expose(data, has_result and out is None, may_copy)
    target = None
    if out is not None:
        target, out_name, write_back = expose(out, True, may_copy)
        if out_name != name:
            raise TypeError(f"the input holds {name}, and the output {out_name}")
    elif not has_result and isinstance(source, memoryview) and source.readonly:
        if not may_copy:
            raise NeedsCopy
        source = memoryview(bytearray(source))
    dtype = WIRE_TYPES.get(name)
    if dtype is None:
        dtype, op = _stand_in(collective, name, op)
    return (collective, dtype, op, wire, root, source, target), write_back if has_result else None


def _stand_in(collective: str, name: str, op: str) -> tuple[str, str]:
    """The type and operation that do the work for a type that a switch does not know."""
    if "reduce" not in collective:
        return "u8", op
    if name == "bool" and op in _LOGICAL:
        return "u8", _LOGICAL[op]
    if name in _COMPLEX_PARTS and op in ("sum", "avg"):
        return _COMPLEX_PARTS[name], op
    raise TypeError(f"{op} is not defined for {name}")
