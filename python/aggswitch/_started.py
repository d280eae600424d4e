"""The future of work that a group has started."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ._native import Member

T = TypeVar("T")


class Started(Future[T]):
    """It cannot be cancelled, since the other ranks count on it.

    `on_failure` hears of an exception before anything that waits does.
    """

    def __init__(self, member: Member, on_failure: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._member, self._on_failure = member, on_failure
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(fn)
        # The collectives that it makes belong before the next in line, which therefore waits.
        if not self.done():
            with contextlib.suppress(ValueError):  # The group is closed.
                self._member.start(None)

    def end(self, result: T, error: BaseException | None) -> None:
        if error is None:
            self.set_result(result)
        else:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._on_failure(error)
        self.set_exception(error)

    def run(self, work: Callable[[], T]) -> None:
        try:
            result = work()
        except BaseException as error:  # noqa: BLE001 (the future carries it)
            self.fail(error)
        else:
            self.set_result(result)
