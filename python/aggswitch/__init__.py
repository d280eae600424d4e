"""Collectives through an in-network aggregation switch, for NumPy and PyTorch."""

import sys

from ._errors import Error, MismatchError, PeerError, RefusedError, SwitchError, Timeout
from ._group import Group, Op, Wire
from ._native import VERSION, Switch
from ._registration import register_backend

__all__ = [
    "Error",
    "Group",
    "MismatchError",
    "Op",
    "PeerError",
    "RefusedError",
    "Switch",
    "SwitchError",
    "Timeout",
    "Wire",
    "register_backend",
]
__version__ = VERSION

# A PyTorch that is imported later finds the backend through the package's entry points.
if sys.modules.get("torch") is not None:
    register_backend()
