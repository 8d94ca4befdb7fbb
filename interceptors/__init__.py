"""Guards that keep chains of gRPC services standing under overload and failure."""

from . import deadline
from ._checks import PolicyError
from ._config.policy import ClientPolicy, ServerPolicy
from ._guards import ClientGuard, ServerGuard
from ._policies.breaker import Breaker
from ._policies.budget import RetryBudget
from ._policies.compartment.bulkhead import Bulkhead
from ._policies.fallback import Fallback
from ._policies.hedge import Hedge
from ._policies.rate_limit import RateLimit
from ._policies.resume import Resume
from ._policies.retry import Retry
from ._policies.shed.settings import Shed
from ._policies.throttle import Throttle
from ._refusals import Refusal, refusal
from ._scope import priority, tenant

__all__ = [
    "Breaker",
    "Bulkhead",
    "ClientGuard",
    "ClientPolicy",
    "Fallback",
    "Hedge",
    "PolicyError",
    "RateLimit",
    "Refusal",
    "Resume",
    "Retry",
    "RetryBudget",
    "ServerGuard",
    "ServerPolicy",
    "Shed",
    "Throttle",
    "deadline",
    "priority",
    "refusal",
    "tenant",
]
