from collections.abc import Callable
from typing import Self, TypeAlias, TypeVar, final

_T = TypeVar("_T")
_Memory: TypeAlias = memoryview | tuple[int, int, object]

__all__ = ["VERSION", "Member", "Switch", "in_default_float_mode", "main"]

VERSION: str

def in_default_float_mode(work: Callable[[], _T]) -> _T: ...
def main(args: list[str]) -> int: ...

@final
class Member:
    def __new__(
        cls,
        switch: str | None,
        job: str | None,
        rank: int | None,
        workers: int | None,
        transport: str | None,
        token: str | None,
        secret: str | None,
        timeout: float | None,
        is_agreed: bool,
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def workers(self) -> int: ...
    def run(
        self,
        collective: str,
        dtype: str,
        op: str,
        wire: str,
        root: int,
        input: _Memory,
        output: _Memory | None,
    ) -> None: ...
    def refuse(self) -> None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def abort(self, reason: str) -> None: ...
    def leave(self) -> None: ...

@final
class Switch:
    def __new__(cls, listen: str = "127.0.0.1:0", *, token: str | None = None) -> Self: ...
    @property
    def address(self) -> str: ...
    def has_jobs(self) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
