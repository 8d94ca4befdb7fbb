"""The policies that admit a call, one to a file. `Stage` is their contract."""

from ..admission import Stage
from .bulkhead import BulkheadStage
from .ceilings import CeilingsStage
from .rate_limit import RateLimitStage
from .shared_rate_limit import SharedRateLimitStage
from .shed import ShedStage
from .tenant import TenantStage

STAGES: tuple[type[Stage], ...] = (
    TenantStage,
    RateLimitStage,
    SharedRateLimitStage,
    CeilingsStage,
    BulkheadStage,
    ShedStage,
)
"""In the order that a call meets them. Slots come last, so that none is held while another stage decides."""
