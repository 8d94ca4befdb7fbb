"""The policies that admit an attempt, one to a file. `Stage` is their contract."""

from ..attempt import Stage
from .breaker import BreakerStage
from .bulkhead import BulkheadStage
from .hedge import HedgeStage
from .rate_limit import RateLimitStage
from .throttle import ThrottleStage

STAGES: tuple[type[Stage], ...] = (BreakerStage, ThrottleStage, RateLimitStage, BulkheadStage, HedgeStage)
"""In the order that an attempt meets them. Hedging is last, as its delay starts when the attempt is sent."""
