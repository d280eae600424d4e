"""Why a join or a collective failed. A wrong argument is a ValueError or a TypeError instead."""


class Error(RuntimeError):
    """The job is over: the other ranks are told, and each later call raises the same."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class RefusedError(Error):
    """The switch would not let this rank join."""


class SwitchError(Error):
    """The switch cannot be reached, has died, or has ended the job."""


class MismatchError(Error):
    """Ranks made different calls. The message shows both."""


class PeerError(Error):
    """The rank `rank` died, failed, or left before a collective that needs it."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank


class Timeout(Error):
    """Nothing moved for the whole timeout. `waiting_for` has the ranks that were awaited."""

    def __init__(self, message: str, waiting_for: list[int]) -> None:
        super().__init__(message, waiting_for)
        self.waiting_for = waiting_for
