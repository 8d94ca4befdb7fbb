"""The scenarios, in the order in which they run."""

from .base import Scenario
from .failures import Deadline, Degrade, Flaky, Healthy, Outage, Partial
from .fairness import FanOut, Tenants
from .overload import Overload, Priorities, Spike
from .replicas import Restart, Sick, Stream
from .writes import Outbox, Payment

__all__ = ["SCENARIOS", "Outbox", "Scenario"]

_KINDS = (
    *(Healthy, Deadline, Flaky, Partial, Outage, Sick, Restart, Stream),
    *(Overload, Spike, Priorities, FanOut, Tenants, Payment, Degrade, Outbox),
)
SCENARIOS: dict[str, Scenario] = {kind.name: kind() for kind in _KINDS}
