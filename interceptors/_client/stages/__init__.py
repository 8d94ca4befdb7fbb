"""The policies that admit an attempt, one to a file. `Stage` is their contract."""

from ..attempt import Stage
from .breaker import BreakerStage
from .bulkhead import BulkheadStage
from .hedge import HedgeStage
from .move import MoveStage
from .rate_limit import RateLimitStage
from .throttle import ThrottleStage

STAGES: tuple[type[Stage], ...] = (
    BreakerStage,
    ThrottleStage,
    RateLimitStage,
    BulkheadStage,
    HedgeStage,
    MoveStage,
)
"""In the order that an attempt meets them. The last two need an attempt that is about to be sent."""
