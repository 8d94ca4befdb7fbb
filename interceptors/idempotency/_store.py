"""What a store does. Each operation is atomic, and times are on the store's own clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

VERSION = 1
"""The format of a record: its key, fingerprint and outcome. tests/idempotency/format_v1 freezes it."""

# Neither a bad URL nor a parser's complaint is shown: in a malformed one, any part may be the password.
URL_HINT = ", with any @, / or # in its password percent-encoded"


class Claim(NamedTuple):
    key: str
    fingerprint: str  # of the request
    owner: str  # unique to one attempt; see `_format.new_owner`
    lease: float
    ttl: float
    caller: int = 0  # 32 bits that stand for its identity, in this process


class Record(NamedTuple):
    version: int
    fingerprint: str
    outcome: bytes | None  # None while the handler runs


class StoreFull(Exception):
    pass


class OutcomeDropped(Exception):
    """The key has run, and the store has kept only that fact."""


class Store(ABC):
    _blocks = True  # its operations do I/O, so they are kept off the event loop

    @abstractmethod
    def _claim(self, claim: Claim) -> Record | None:
        """None if the key is now the claim's; otherwise the key's existing record.

        A key is free if it has no record or an expired one. It is taken over if its record is of this
        version and fingerprint, has no outcome, and its lease has ended.
        """

    @abstractmethod
    def _owner(self, key: str) -> str | None:
        """The owner of the key's record, if it has one."""

    @abstractmethod
    def _renew(self, claim: Claim) -> bool:
        """Starts the lease anew. False, with nothing changed, unless the key is the claim's and running."""

    @abstractmethod
    def _save(self, claim: Claim, outcome: bytes) -> bool:
        """Keeps the outcome for `ttl`. False, with nothing changed, if the key is no longer the claim's."""

    @abstractmethod
    def _release(self, claim: Claim) -> None:
        """Frees the key, if it is still the claim's."""
