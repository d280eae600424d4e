"""One rank of a job: collectives on arrays, tensors and buffers."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, ParamSpec, Self, TypeAlias, TypeVar, cast

from . import _exit
from ._arrays import WIRE_TYPES, empty, expose, fix_size
from ._background import Background
from ._errors import Error
from ._native import Member

Op: TypeAlias = Literal["sum", "avg", "prod", "min", "max", "and", "or", "xor"]
Wire: TypeAlias = Literal["exact", "f16", "bf16"]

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
        self._adopt(Member(switch, job, rank, workers, transport, token, secret, timeout, False))

    def _adopt(self, member: Member) -> None:
        self._member = member
        # The calls that failed work did not make would pair later ones with the wrong ones.
        self._background = Background(lambda error: member.abort(_describe(error)))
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
        return self._background.start(functools.partial(work, *args, **kwargs))

    def set_timeout(self, seconds: float) -> None:
        """Changes how long later collectives wait for a rank that is alive."""
        self._background.wait()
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
            if self._background.unfinished:
                with contextlib.suppress(ValueError):  # The group is closed.
                    self._background.start(self._member.refuse)
            else:
                self._member.refuse()

    def _close(self, has_failed: bool) -> None:
        if has_failed and not all(f.done() for f in self._background.unfinished.copy()):
            self.abort("it raised an exception with collectives unfinished")
        try:
            self._background.stop()
        finally:
            self._member.leave()

    def _share(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape or shape[0] % self.workers:
            raise ValueError(
                f"the first axis of shape {shape} cannot be shared evenly among {self.workers} ranks"
            )
        return (shape[0] // self.workers, *shape[1:])

    def _run(
        self,
        collective: str,
        data: Any,
        out: Any,
        op: str = "sum",
        wire: str = "exact",
        root: int = 0,
        has_result: bool = True,
    ) -> None:
        if self._background.unfinished:
            self._background.wait()
        source, name, write_back = expose(data, has_result and out is None)
        target = None
        if out is not None:
            target, out_name, write_back = expose(out, True)
            if out_name != name:
                raise TypeError(f"the input holds {name}, and the output {out_name}")
        elif not has_result and isinstance(source, memoryview) and source.readonly:
            source = memoryview(bytearray(source))
        dtype = WIRE_TYPES.get(name)
        if dtype is None:
            dtype, op = _stand_in(collective, name, op)
        self._member.run(collective, dtype, op, wire, root, source, target)
        if write_back is not None and has_result:
            write_back()


def _stand_in(collective: str, name: str, op: str) -> tuple[str, str]:
    """The type and operation that do the work for a type that a switch does not know."""
    if "reduce" not in collective:
        return "u8", op
    if name == "bool" and op in _LOGICAL:
        return "u8", _LOGICAL[op]
    if name in _COMPLEX_PARTS and op in ("sum", "avg"):
        return _COMPLEX_PARTS[name], op
    raise TypeError(f"{op} is not defined for {name}")


def _describe(error: BaseException) -> str:
    return f"started work raised {type(error).__name__}: {error}"
