"""The `torch.distributed` backend. `init_process_group("aggswitch")` needs no import of it."""

from ._process_group import Options, ProcessGroup

__all__ = ["Options", "ProcessGroup"]
