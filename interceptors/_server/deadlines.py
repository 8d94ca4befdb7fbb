"""A caller sends its deadline twice: as gRPC's time left, and as a time on its own clock."""

from __future__ import annotations

from time import time

from .._checks import LONGEST
from .._policies.skew import disagree
from .._wire import parse_time
from .plan import ServerPlan


def set_by_policy(plan: ServerPlan, *, streams: bool) -> str:
    """To end the details of a call that the policy's timeout ended."""
    seconds = plan.stream_timeout if streams else plan.timeout
    return f" (the deadline was set by ServerPolicy.timeout = {seconds:g} s)"


def no_first_message(plan: ServerPlan) -> str:
    return f"no message within ServerPolicy.first_message_timeout = {plan.first_message_timeout:g} s"


def relative_time_left(native: float, tagged: float) -> float:
    """gRPC's own is rounded up. A tag that is far from it was forwarded from another call."""
    return native if disagree(native, tagged) else min(native, tagged)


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
        usable, skewed = abs(absolute) <= LONGEST, False  # a guard never sends it alone, so it is meant
    else:
        usable, skewed = abs(relative - absolute) <= plan.max_clock_skew, disagree(relative, absolute)
    if usable and (relative is None or absolute < relative):
        return absolute, "absolute", False, skewed
    return relative, "relative", not usable, skewed
