"""The handles that PyTorch waits on."""

import concurrent.futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Timeout


class Work(dist.Work):
    """A collective that fills `outputs`. With no `progress` it has ended already."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        progress: concurrent.futures.Future[None] | None = None,
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._progress = progress

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._progress is not None:
            # PyTorch's "no timeout" is zero.
            seconds = timeout.total_seconds() if timeout else None
            try:
                self._progress.result(seconds)
            except TimeoutError:
                raise Timeout(f"the collective is still running after {timeout}", []) from None
        return True

    def is_completed(self) -> bool:
        return self._progress is None or self._progress.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._progress.exception() if self._progress and self._progress.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        # With its devices named, a future orders the streams of its callbacks and its waiters.
        devices: list[Any] = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
        ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)
        # Only a callback that raises fails a future for C++ too. After `set_exception`, DDP's
        # reducer would take the exception for a tensor.
        future = ended.then(lambda _: self.result())
        if self._progress is None:
            ended.set_result(None)
        else:
            self._progress.add_done_callback(lambda _: ended.set_result(None))
        return future


# What every blocking call gives, since making one for each would be much of a small call's time.
DONE = Work([])
