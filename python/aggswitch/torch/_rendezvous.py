"""How the ranks of a process group exchange a few bytes through PyTorch's store."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._errors import Timeout

# The seconds for which a rank asks the store again at once. Ranks mostly come together.
_EAGER = 0.005


class Exchange:
    """Gives each rank every rank's bytes, and with them every rank's `note`.

    A store outlives a restart, and a group that is made again gets the old one's prefix. So each side
    believes only what holds a nonce that it has just made. It polls, since a store's own wait cannot be
    interrupted and names no rank.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, note: Any) -> None:
        self._store, self._rank, self._size, self._note = store, rank, size, note
        self._timeout, self._began = timeout.total_seconds(), time.monotonic()
        self.notes: list[Any] = []

    def __call__(self, own: bytes) -> list[bytes]:
        # Or a rank that is slow to see this round end could answer the next with this one's words.
        self._store = PrefixStore("next", self._store)
        nonce = secrets.token_hex(8)
        words = [nonce, own.hex(), self._note]
        everyone = self._follow(nonce, words) if self._rank else self._lead(nonce, words)
        self.notes = [note for _, _, note in everyone]
        return [bytes.fromhex(theirs) for _, theirs, _ in everyone]

    def _lead(self, call: str, words: list[Any]) -> Any:
        store, keys = self._store, [f"{call}/{rank}" for rank in range(1, self._size)]
        store.set("call", call)
        while keys and not store.check(keys):
            self._pause(lambda: [r for r, key in enumerate(keys, 1) if not store.check([key])])
        everyone = [words, *(json.loads(store.get(key)) for key in keys)]
        store.set(call, json.dumps(everyone))
        # Last, and never overwritten: the next call may come before a rank has looked.
        for nonce, _, _ in everyone[1:]:
            store.set(nonce, call)
        return everyone

    def _follow(self, nonce: str, words: list[Any]) -> Any:
        store, answered = self._store, None
        while not (answered and store.check([nonce])):
            if (answered or store.check(["call"])) and (call := store.get("call")) != answered:
                store.set(f"{call.decode()}/{self._rank}", json.dumps(words))
                answered = call
            self._pause(lambda: [] if store.check(["call"]) else [0])
        return json.loads(store.get(store.get(nonce).decode()))

    def _pause(self, absent: Callable[[], list[int]]) -> None:
        waited = time.monotonic() - self._began
        if waited > self._timeout:
            ranks = absent()
            names = ", ".join(f"rank {rank}" for rank in ranks) or "the other ranks"
            message = f"timed out after {self._timeout:g}s: waiting for {names} to make the group"
            raise Timeout(message, ranks)
        if waited > _EAGER:
            time.sleep(min(waited / 10, 0.1))


def master(store: Store) -> str:
    """A host that every rank can reach."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()
