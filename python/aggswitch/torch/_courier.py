"""Messages between two ranks, which a switch does not carry. They go through Gloo.

Gloo's connections cost more than all the rest of a group. So a group whose ranks all share a mesh of
them already, as a subgroup's do, uses that one, under tags of its own.
"""

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from .._native import Meeting, runs_shard

# A Gloo tag is a group's context and a tag below `_OWN_TAG`, or else `_HASHED` and a hash of both.
_CONTEXTS = 1 << 14
_OWN_TAG = (1 << 16) - 1
_HASHED = 1 << 30


@dataclass(eq=False)
class _Mesh:
    gloo: Any
    process: int = field(default_factory=os.getpid)
    users: int = 0
    free_context: int = 0
    # After a timeout Gloo closes every connection.
    is_broken: bool = False


_meshes: weakref.WeakValueDictionary[str, _Mesh] = weakref.WeakValueDictionary()


def offer() -> dict[str, tuple[int, int]]:
    """For each of this process's meshes, its rank there and its first free context."""
    return {
        name: (mesh.gloo.rank(), mesh.free_context)
        for name, mesh in list(_meshes.items())
        if mesh.users and mesh.process == os.getpid() and not mesh.is_broken
        if mesh.free_context < _CONTEXTS
    }


class Courier:
    """One group's way to its other ranks. `offers` holds what each of them gave `offer`."""

    def __init__(
        self, meeting: Meeting, store: Store, rank: int, offers: list[Any], timeout: timedelta
    ) -> None:
        self.timeout, self._rank = timeout, rank
        name = min(set(offers[0]).intersection(*offers), default=None)
        if name is None or len({offer[name][0] for offer in offers}) < len(offers):
            gloo = make_gloo(
                meeting.address, PrefixStore(meeting.job, store), rank, len(offers), timeout
            )
            mesh = _meshes[meeting.job] = _Mesh(gloo)
            self._places, self._context = list(range(len(offers))), 0
        else:
            mesh = _meshes[name]
            self._places = [offer[name][0] for offer in offers]
            self._context = max(offer[name][1] for offer in offers)
        mesh.users, mesh.free_context = mesh.users + 1, self._context + 1
        self._mesh: _Mesh | None = mesh

    def send(self, tensor: Tensor, rank: int, tag: int | None) -> dist.Work:
        """Sends `tensor`. With no tag, it is a part of a collective."""
        plain, mesh = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous(), self._open()
        return _Transfer(self, mesh, mesh.gloo.send([plain], self._place(rank), self._tag(tag)))

    def receive(self, tensor: Tensor, rank: int | None, tag: int | None) -> dist.Work:
        """Fills `tensor` from `rank`, or from any."""
        into, mesh, finish = tensor, self._open(), None
        if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
            into = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

            def finish() -> None:
                with torch.inference_mode():
                    tensor.data.copy_(into)

        if rank is None:
            work = mesh.gloo.recv_anysource([into], self._tag(tag))
        else:
            work = mesh.gloo.recv([into], self._place(rank), self._tag(tag))
        return _Transfer(self, mesh, work, finish)

    def swap(self, sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
        """Sends each rank its bytes and fills each rank's, this one's too, as a part of a collective."""
        if self._rank in sent and self._rank in received:
            received[self._rank].copy_(sent[self._rank])
        works = [
            post(tensor, rank, None)
            for post, tensors in [(self.receive, received), (self.send, sent)]
            for rank, tensor in tensors.items()
            if rank != self._rank and tensor.numel()
        ]
        for work in works:
            work.wait()

    def close(self) -> None:
        mesh, self._mesh = self._mesh, None
        if mesh is None or mesh.process != os.getpid():
            return
        mesh.users -= 1
        if mesh.users or not runs_shard():
            return
        # The process will stay for its peers, so none must be left waiting for it in Gloo. That has
        # no call to hang up, but closes all its connections when a receive times out.
        for peer in set(range(mesh.gloo.size())) - {mesh.gloo.rank()}:
            with contextlib.suppress(RuntimeError):
                work = mesh.gloo.recv([torch.empty(1, device="cpu")], peer, 2 * _HASHED - 1)
                work.wait(timedelta(milliseconds=1))

    def _open(self) -> _Mesh:
        if self._mesh is None:
            raise ValueError("the group is closed")
        return self._mesh

    def _place(self, rank: int) -> int:
        if not 0 <= rank < len(self._places):
            raise ValueError(f"{rank} is not a rank of a group of {len(self._places)}")
        return self._places[rank]

    def _tag(self, tag: int | None) -> int:
        if tag is None or 0 <= tag < _OWN_TAG:
            return self._context << 16 | (_OWN_TAG if tag is None else tag)
        if tag < 0:
            raise ValueError(f"a tag cannot be {tag}")
        # Within a group no two tags meet unless they are `_HASHED` apart.
        return _HASHED | (tag + zlib.crc32(str((self._context, tag // _HASHED)).encode())) % _HASHED


class _Transfer(dist.Work):
    """Gloo's send or receive, with the group's own timeout and ranks."""

    def __init__(
        self,
        courier: Courier,
        mesh: _Mesh,
        inner: dist.Work,
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._courier, self._mesh, self._inner, self._finish = courier, mesh, inner, finish
        self._is_done = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            if not self._is_done and self._inner.wait(timeout or self._courier.timeout):
                self._is_done = True
                if self._finish is not None:
                    self._finish()
        except RuntimeError:
            self._mesh.is_broken = True
            raise
        return self._is_done

    def is_completed(self) -> bool:
        return self._is_done

    def source_rank(self) -> int:
        return self._courier._places.index(self._inner._source_rank())

    _source_rank = source_rank


def make_gloo(address: str | None, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A Gloo group at `address`, unless `GLOO_SOCKET_IFNAME` says where."""
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    if address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, size, timeout)
    # By itself Gloo takes the address of the host's name, which the others often cannot reach.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = 1
    return gloo(store, rank, size, options)
