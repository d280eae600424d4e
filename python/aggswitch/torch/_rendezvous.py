"""How the ranks of a process group agree, through PyTorch's store, on a job and its switches."""

import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._errors import Error, Timeout
from .._native import Switch

_LOOPBACK = "127.0.0.1"
# The most switches that a job can be striped over.
_MAX_SHARDS = 256


@dataclass
class Meeting:
    """What the ranks have agreed."""

    job: str
    secret: str
    # A store with nothing in it from any earlier group.
    store: Store
    # Where the other ranks can reach this one, if that is known.
    address: str | None
    # The embedded shards' token, the rank that runs each, and this rank's own.
    token: str | None
    owners: dict[str, int]
    shard: Switch | None


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> Meeting:
    """Names the job and, with `AGGSWITCH` unset, starts a shard on each host."""
    deadline = _Deadline(timeout)
    hello: dict[str, Any] = {
        "nonce": secrets.token_hex(8),
        "host": _host(),
        "address": _address_toward(_master(store)),
        "has_switch": bool(os.environ.get("AGGSWITCH", "").strip()),
    }
    if rank == 0:
        plan = _lead(store, size, hello, deadline)
    else:
        plan = _follow(store, rank, hello, deadline)
    if "error" in plan:
        raise Error(plan["error"])

    address = _LOOPBACK if plan["is_local"] else hello["address"]
    if not plan["is_local"] and not _is_public(address):
        # On the master, its own name often stands for a loopback address.
        address = _address_toward(plan["landmark"])
    store = PrefixStore(plan["job"], store)
    # With a secret of the user's, reading the store is not enough to join.
    secret = plan["secret"] + os.environ.get("AGGSWITCH_JOB_SECRET", "").strip()
    meeting = Meeting(plan["job"], secret, store, address, plan["token"], {}, None)
    if rank in plan["owners"]:
        if address is None:
            raise Error(f"rank {rank} has no IPv4 route to the other hosts: set AGGSWITCH")
        meeting.shard = Switch(f"{address}:0", token=plan["token"])
        store.set(f"shard/{rank}", meeting.shard.address)
    shards = deadline.collect(store, {owner: f"shard/{owner}" for owner in plan["owners"]})
    meeting.owners = {shard.decode(): owner for owner, shard in shards.items()}
    return meeting


class _Deadline:
    """Waits by polling: a store's own wait cannot be interrupted, and names no rank."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout, self._began = timeout.total_seconds(), time.monotonic()

    def pause(self, absent: Callable[[], list[int]]) -> None:
        waited = time.monotonic() - self._began
        if waited > self._timeout:
            ranks = absent()
            names = ", ".join(f"rank {rank}" for rank in ranks) or "the other ranks"
            message = f"timed out after {self._timeout:g}s: waiting for {names} to make the group"
            raise Timeout(message, ranks)
        time.sleep(min(0.001 + waited / 10, 0.1))

    def collect(self, store: Store, keys: dict[int, str]) -> dict[int, bytes]:
        """The value that each rank puts under its key."""
        while keys and not store.check(list(keys.values())):
            self.pause(lambda: [rank for rank, key in keys.items() if not store.check([key])])
        return {rank: store.get(key) for rank, key in keys.items()}


# A store outlives a restart, and a group that is made again gets the old one's prefix. So each side
# believes only what is filed under a nonce that it has just made.


def _lead(store: Store, size: int, own: dict[str, Any], deadline: _Deadline) -> Any:
    store.set("call", own["nonce"])
    keys = {rank: f"hello/{own['nonce']}/{rank}" for rank in range(1, size)}
    hellos = [own, *map(json.loads, deadline.collect(store, keys).values())]
    plan = _plan(hellos)
    for hello in hellos[1:]:
        store.set(f"plan/{hello['nonce']}", json.dumps(plan))
    return plan


def _follow(store: Store, rank: int, hello: dict[str, Any], deadline: _Deadline) -> Any:
    key, answered = f"plan/{hello['nonce']}", None
    while not store.check([key]):
        if store.check(["call"]) and (call := store.get("call").decode()) != answered:
            store.set(f"hello/{call}/{rank}", json.dumps(hello))
            answered = call
        deadline.pause(lambda: [] if store.check(["call"]) else [0])
    return json.loads(store.get(key))


def _plan(hellos: list[dict[str, Any]]) -> dict[str, Any]:
    has_switch = [hello["has_switch"] for hello in hellos]
    if any(has_switch) and not all(has_switch):
        with_it, without = has_switch.index(True), has_switch.index(False)
        return {"error": f"AGGSWITCH is set for rank {with_it} and not for rank {without}"}
    first_ranks: dict[str, int] = {}
    for rank, hello in enumerate(hellos):
        first_ranks.setdefault(hello["host"], rank)
    is_embedded, is_local = not has_switch[0], len(first_ranks) == 1
    landmark = next((h["address"] for h in hellos if _is_public(h["address"])), None)
    if is_embedded and not is_local and landmark is None:
        return {
            "error": "the ranks are on several hosts, and none knows an IPv4 address that the others "
            "can reach: set MASTER_ADDR to one, or set AGGSWITCH"
        }
    name = os.environ.get("AGGSWITCH_JOB", "").strip() or "torch"
    return {
        "job": f"{name}-{secrets.token_hex(6)}",
        "secret": secrets.token_hex(16),
        "token": secrets.token_hex(16) if is_embedded else None,
        "owners": list(first_ranks.values())[:_MAX_SHARDS] if is_embedded else [],
        "is_local": is_local,
        "landmark": landmark,
    }


def _host() -> str:
    """What is the same for exactly those ranks that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/thread-self/ns/net')}"


def _master(store: Store) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()


def _address_toward(host: str | None) -> str | None:
    """This host's address on the route to `host`. Nothing is sent."""
    if host is None:
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


def _is_public(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback
