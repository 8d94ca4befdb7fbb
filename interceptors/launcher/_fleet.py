"""The guards that a launched process makes from its policy file, and keeps in step with it."""

from __future__ import annotations

import collections
import os
import threading
import tomllib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _checks as checks
from .._checks import PolicyError
from .._config import document, source
from .._config.document import Document
from .._config.policy import given
from .._config.schema import SIDES
from .._config.table import EVERYTHING, Table
from .._guards import _GUARDS, ClientGuard, Guard, ServerGuard
from .._log import LOGGER
from .._plans.plans import Plans
from ._settings import Settings

MOST_TARGETS = 256
_LONGEST_CARRIED = 30_000  # characters; systems limit the size of a variable

_Guard = TypeVar("_Guard", bound=Guard[Any, Any])


def doubts(loaded: Document) -> list[str]:
    found = list(loaded.notes)
    everywhere = loaded.table("client").policies.get(EVERYTHING)
    if everywhere is not None and getattr(given(everywhere).get("retry"), "codes", None):
        text = (
            "these codes apply to every method of every SDK, so writes can be repeated. "
            "Put them under the keys of the methods that are safe to run twice"
        )
        found.append((("client", EVERYTHING, "retry"), text))
    return [loaded.source.message(place, text) for place, text in found]


def try_out(loaded: Document) -> None:
    """Raises if a server's policies need what is missing here, such as an extra. No guard is left behind."""
    _GUARDS.discard(ServerGuard(_in_effect(loaded, "server", observe=False)))


def to_carry(path: str) -> dict[str, Any] | None:
    """The parsed file, if it is fit for the environment."""
    text = source.read(path)
    fits = len(text) <= _LONGEST_CARRIED and checks.without_passwords(text) == text
    return tomllib.loads(text) if fits else None


class _NoticingPlans(Plans[Any]):
    """A method's first call in a process, forked or not, looks up its plan here. Later ones pay nothing."""

    on_use: Callable[[], None]

    def __missing__(self, method: str | bytes) -> Any:
        self.on_use()
        return super().__missing__(method)


class Fleet:
    def __init__(self, settings: Settings, on_use: Callable[[], None]) -> None:
        self._settings = settings
        self._on_use = on_use
        self._lock = threading.RLock()
        self._server: ServerGuard | None = None
        # A channel keeps its guard alive. The latest are kept too, as some SDKs make a channel a call.
        self._clients: weakref.WeakValueDictionary[str, ClientGuard] = weakref.WeakValueDictionary()
        self._kept: collections.OrderedDict[str, ClientGuard] = collections.OrderedDict()
        self._names: set[str] = set()
        self._seen = self._handled = self._content()
        try:
            self._loaded, self._observe = document.from_toml(settings.policies), settings.observe
        except PolicyError as error:
            carried = settings.started_with
            self._loaded = document.from_dict(carried or {}, "client")
            self._observe = settings.observe or carried is None
            instead = "only observes" if carried is None else "has the policies of the launch"
            LOGGER.error("Until its policy file is mended, process %d %s: %s", os.getpid(), instead, error)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def server(self) -> ServerGuard:
        with self._lock:
            if self._server is None:
                self._server = self._noticing(ServerGuard(self._policies("server")))
            return self._server

    def client(self, target: str) -> ClientGuard:
        with self._lock:
            if (guard := self._clients.get(target)) is None:
                guard = self._noticing(ClientGuard(self._policies("client"), name=self._name(target)))
            self._clients[target] = self._kept[target] = guard
            self._kept.move_to_end(target)
            if len(self._kept) > MOST_TARGETS:
                self._kept.popitem(last=False)
            return guard

    def _name(self, target: str) -> str:
        """It labels metrics, whose series an SDK keeps for ever. A query may hold a secret."""
        name = checks.shown(target.partition("?")[0], str)
        if len(self._names) < MOST_TARGETS:
            self._names.add(name)
        return name if name in self._names else "_OTHER"

    def _noticing(self, guard: _Guard) -> _Guard:
        guard._plans = plans = _NoticingPlans(guard._plan_kind, guard._plans.table, guard._plans.states)
        plans.on_use = self._on_use
        return guard

    def _policies(self, side: str) -> dict[str, Any]:
        return _in_effect(self._loaded, side, observe=self._observe)

    def _content(self) -> str | None:
        try:
            return source.read(self._settings.policies)
        except PolicyError:
            return None

    def follow_file(self) -> None:
        """Takes an edit once two looks in a row agree, since half of a file can be valid too."""
        before, self._seen = self._seen, self._content()
        if self._seen != before or self._seen == self._handled:
            return
        try:
            loaded = document.from_toml(self._settings.policies)
            if self._content() != before:
                return
            self._apply(loaded)
        except PolicyError as error:
            LOGGER.error("The old policies stay in force: %s", error)
        else:
            for doubt in doubts(loaded):
                LOGGER.warning("%s", doubt)
        self._handled = before

    def _apply(self, loaded: Document) -> None:
        for side in SIDES:
            if side not in loaded.tables and self._loaded.table(side).policies:
                problem = f"there is no {side} section. To remove every policy, give an empty one: [{side}]"
                raise PolicyError(loaded.source.message((), problem))
        try_out(loaded)
        with self._lock:
            self._loaded, self._observe = loaded, self._settings.observe
            server, clients = self._server, list(self._clients.values())
        if server is not None:
            server.update(self._policies("server"))
        policies = self._policies("client")
        for guard in clients:
            guard.update(policies)


def _in_effect(loaded: Document, side: str, *, observe: bool) -> dict[str, Any]:
    table = loaded.table(side)
    if observe:
        kind: Any = table.kind
        table = Table(kind, dict.fromkeys([EVERYTHING, *table.policies], kind(enforce=False))).over(table)
    return table.policies
