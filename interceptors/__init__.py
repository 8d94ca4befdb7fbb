"""Guards that keep chains of gRPC services standing under overload and failure."""

from . import deadline
from ._scope import priority

__all__ = ["deadline", "priority"]
