"""Work that runs on a thread of its own, in the order in which it was started."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_Queue: TypeAlias = SimpleQueue[Callable[[], None] | None]


class Background:
    """A queue and its thread. `on_failure` hears of work that raises, before its future does.

    It is no `ThreadPoolExecutor`, which at exit would wait for work that an uncaught exception has
    left with no peers.
    """

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        # Work is here until the callbacks of its future have run too.
        self.unfinished: set[Future[Any]] = set()
        self._on_failure = on_failure
        self._changed = threading.Condition()
        self._queue: _Queue = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._process = os.getpid()
        weakref.finalize(self, self._queue.put, None).atexit = False

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Queues `work`. What work or its callbacks start runs at once, before the next in line."""
        if self.is_inherited():
            raise ValueError("a forked child cannot use its parent's group")
        future: Future[T] = Future()
        # It cannot be cancelled: the other ranks count on it.
        future.set_running_or_notify_cancel()
        if self._is_current():
            self._run(work, future)
            return future
        with self._changed:
            if self._is_stopped:
                raise ValueError("the group is closed")
            if self._thread is None:
                self._thread = threading.Thread(
                    target=_serve, args=[self._queue], name="aggswitch", daemon=True
                )
                self._thread.start()
            self.unfinished.add(future)
            self._queue.put(lambda: self._run(work, future))
        return future

    def wait(self) -> None:
        """Waits for all work that another thread is to run."""
        if not self._is_current() and not self.is_inherited():
            with self._changed:
                self._changed.wait_for(lambda: not self.unfinished)

    def stop(self) -> None:
        """Waits for all work, and ends the thread."""
        if self.is_inherited():
            return
        with self._changed:
            self._is_stopped = True
            self._queue.put(None)
        if self._thread is not None and not self._is_current():
            self._thread.join()

    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread."""
        return os.getpid() != self._process

    def _is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            result = work()
        except BaseException as error:  # noqa: BLE001 (the future carries it)
            if not getattr(error, "_is_harmless", False):
                self._on_failure(error)
            future.set_exception(error)
        else:
            future.set_result(result)
        finally:
            with self._changed:
                self.unfinished.discard(future)
                self._changed.notify_all()


def _serve(queue: _Queue) -> None:
    while (task := queue.get()) is not None:
        task()
        # Or an idle thread would keep the task's arrays, and its group.
        del task
