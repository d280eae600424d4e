"""What a process does for its jobs as it ends: its ranks leave, then its shards outstay their peers."""

import atexit
import os
import sys
import threading
import time
import weakref
from typing import Protocol

from ._native import Switch

# How long a shard stays after an uncaught exception: enough to tell its peers.
_AFTER_FAILURE = 2.0


class _Rank(Protocol):
    def _close(self, has_failed: bool) -> None: ...


_ranks: weakref.WeakSet[_Rank] = weakref.WeakSet()
# Each shard, with the seconds for which it waits for its peers.
_shards: dict[Switch, float] = {}
_lock = threading.Lock()
_is_hooked = False


def _forget() -> None:
    global _lock, _is_hooked
    _lock, _is_hooked = threading.Lock(), False
    _ranks.clear()
    _shards.clear()


def leave_at_exit(rank: _Rank) -> None:
    """Has `rank` leave its job when the process ends, if it is still there."""
    global _is_hooked
    with _lock:
        _ranks.add(rank)
        # A forked `multiprocessing.Process` ends without running `atexit`.
        util = sys.modules.get("multiprocessing.util")
        if util is not None and util.process.parent_process() is not None and not _is_hooked:
            _is_hooked = True
            util.Finalize(None, _finish, exitpriority=0)


def keep_shard(shard: Switch, patience: float) -> None:
    """Keeps the process from ending, for up to `patience` seconds, while `shard` has a job."""
    _shards[shard] = patience


def retire_shard(shard: Switch) -> bool:
    """Has `shard` stop once its peers have left. Says at once whether it is this process's."""
    if shard not in _shards:
        return False
    deadline = time.monotonic() + _shards[shard]

    def retire() -> None:
        _outstay(shard, deadline)
        _shards.pop(shard, None)

    # At exit no thread can start, and `_finish` does the waiting.
    if threading.main_thread().is_alive():
        threading.Thread(target=retire, name="aggswitch-shard", daemon=True).start()
    return True


def _outstay(shard: Switch, deadline: float) -> None:
    while shard.has_jobs() and time.monotonic() < deadline:
        time.sleep(0.02)
    shard.close()


def _finish() -> None:
    # `multiprocessing` calls this while its child's exception is still on its way up.
    error = getattr(sys, "last_value", None) or sys.exception()
    has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    with _lock:
        ranks = list(_ranks)
    for rank in ranks:
        rank._close(has_failed)
    now = time.monotonic()
    for shard, patience in _shards.copy().items():
        _outstay(shard, now + (_AFTER_FAILURE if has_failed else patience))


atexit.register(_finish)
os.register_at_fork(after_in_child=_forget)
