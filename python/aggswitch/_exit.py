"""What a process does for its jobs as it ends: its ranks leave, then its shard outstays its peers."""

import atexit
import os
import sys
import threading
import weakref
from typing import Protocol

from ._native import outstay

# How long a shard stays after an uncaught exception: enough to tell its peers.
_AFTER_FAILURE = 2.0


class _Rank(Protocol):
    def _close(self, has_failed: bool) -> None: ...


_ranks: weakref.WeakSet[_Rank] = weakref.WeakSet()
# How long it stays otherwise: the longest timeout of its groups.
_patience = _AFTER_FAILURE
_lock = threading.Lock()
_is_hooked = False


def _forget() -> None:
    global _lock, _is_hooked
    _lock, _is_hooked = threading.Lock(), False
    _ranks.clear()


def leave_at_exit(rank: _Rank, patience: float = 0) -> None:
    """Has `rank` leave its job when the process ends, and a shard wait `patience` for its peers."""
    global _is_hooked, _patience
    with _lock:
        _ranks.add(rank)
        _patience = max(_patience, patience)
        # A forked `multiprocessing.Process` ends without running `atexit`.
        util = sys.modules.get("multiprocessing.util")
        if util is not None and util.process.parent_process() is not None and not _is_hooked:
            _is_hooked = True
            util.Finalize(None, _finish, exitpriority=0)


def _finish() -> None:
    # `multiprocessing` calls this while its child's exception is still on its way up.
    error = getattr(sys, "last_value", None) or sys.exception()
    has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    with _lock:
        ranks = list(_ranks)
    for rank in ranks:
        rank._close(has_failed)
    outstay(_AFTER_FAILURE if has_failed else _patience)


atexit.register(_finish)
os.register_at_fork(after_in_child=_forget)
