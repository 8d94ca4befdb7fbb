"""A caller sends its deadline twice: as gRPC's time left, and as a time on its own clock."""

from __future__ import annotations

from time import time

from .._checks import LONGEST
from .._plans.server import ServerPlan
from .._policies.skew import disagree
from .._wire import parse_time


def callers_time_left(
    plan: ServerPlan, relative: float | None, header: str | bytes
) -> tuple[float | None, str, bool, bool]:
    """Returns the seconds left, their source, whether `header` is unusable, and whether clocks disagree."""
    if not plan.absolute or relative == 0:
        return relative, "relative", False, False
    absolute = parse_time(header)
    if absolute is None:
        return relative, "relative", True, False
    absolute -= time()
    if relative is None:
        usable, skewed = -plan.max_clock_skew <= absolute <= LONGEST, False
    else:
        usable, skewed = abs(relative - absolute) <= plan.max_clock_skew, disagree(relative, absolute)
    if usable and (relative is None or absolute < relative):
        return absolute, "absolute", False, skewed
    return relative, "relative", not usable, skewed
