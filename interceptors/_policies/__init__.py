"""Each policy's settings and state machine. They decide and never wait: no grpc, asyncio or telemetry."""

from collections.abc import Callable
from typing import TypeAlias

Clock: TypeAlias = Callable[[], float]
"""Monotonic seconds."""

Random: TypeAlias = Callable[[], float]
"""Uniform on [0, 1)."""
