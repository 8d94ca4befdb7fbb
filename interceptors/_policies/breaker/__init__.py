"""Stops calling a method whose backend answers next to nothing.

`settings` has what a user writes, `rules` decide when to open, `probes` which calls go while it is open, and
`circuit` holds the state behind pybreaker's interface.
"""

from .circuit import CLOSED, HALF_OPEN, OPEN, STAYS_OPEN, Circuit
from .permit import Permit
from .rules import Failed
from .settings import Breaker

__all__ = ["CLOSED", "HALF_OPEN", "OPEN", "STAYS_OPEN", "Breaker", "Circuit", "Failed", "Permit"]
