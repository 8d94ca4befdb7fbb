"""The private names of other libraries that we read: one module for each library, and none elsewhere.

None is needed for an import. Code that finds one missing calls `lost`, and carries on without it.
"""

from __future__ import annotations

import logging

LOST: dict[str, str] = {}
"""For each missing name, the ability that is lost with it. `status` shows these."""


def lost(name: str, ability: str) -> None:
    """Logs it, the first time only. `ability` completes "Without it, ..."."""
    if name not in LOST:
        LOST[name] = ability
        logging.getLogger("interceptors").warning("%s is missing. Without it, %s.", name, ability)
