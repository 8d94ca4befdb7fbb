"""The guards that a launched process makes from its policy files, and keeps in step with them."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _checks as checks
from .._checks import PolicyError
from .._config import document, source
from .._config.document import Document
from .._config.origin import Origin
from .._config.policy import ClientPolicy, ServerPolicy, given
from .._config.schema import SIDES
from .._config.table import EVERYTHING, Table
from .._guards import _GUARDS, ClientGuard, Guard, ServerGuard
from .._log import LOGGER
from .._plans.plans import Plans
from ._settings import Settings

MOST_TARGETS = 256
_LONGEST_IN_ENVIRONMENT = 30_000  # characters; systems limit the size of a variable

_Guard = TypeVar("_Guard", bound=Guard[Any, Any])


def warnings_about(loaded: Document) -> list[str]:
    found = list(loaded.notes)
    if not loaded.tables:
        found.append(((), "there is no [server] or [client] section, so only the defaults apply"))
    everywhere = loaded.table("client").policies.get(EVERYTHING)  # not a key that names its targets
    if everywhere is not None and getattr(given(everywhere).get("retry"), "codes", None):
        text = (
            "these codes apply to every method of every SDK, so writes can be repeated. "
            "Put them under the keys of the methods that are safe to run twice"
        )
        found.append((("client", EVERYTHING, "retry"), text))
    return [loaded.source.message(place, text) for place, text in found]


def check_requirements(loaded: Document) -> None:
    """Raises if a server's policies need what is missing here, such as an extra. No guard is left behind."""
    _GUARDS.discard(ServerGuard(_in_effect(loaded, "server", observe=False)))


def for_environment(loaded: Document) -> dict[str, Any] | None:
    """The parsed files, or None if they have a password or are too long for an environment variable."""
    text = json.dumps(loaded.data)
    fits = len(text) <= _LONGEST_IN_ENVIRONMENT and checks.without_passwords(text) == text
    return loaded.data if fits else None


class _PlansThatReportUse(Plans[Any]):
    """Calls `on_use` at each method's first call in a process, forked or not. Later calls pay nothing."""

    on_use: Callable[[], None]

    def __missing__(self, method: str | bytes) -> Any:
        self.on_use()
        return super().__missing__(method)


class Registry:
    """One guard for all of the process's servers, and one for each target of its channels."""

    def __init__(self, settings: Settings, on_use: Callable[[], None]) -> None:
        self._settings = settings
        self._on_use = on_use
        self._lock = threading.RLock()
        self._server: ServerGuard | None = None
        # A channel keeps its guard alive. Recent guards are kept too: some SDKs make a channel per call.
        self._clients: weakref.WeakValueDictionary[str, ClientGuard] = weakref.WeakValueDictionary()
        self._kept: collections.OrderedDict[str, ClientGuard] = collections.OrderedDict()
        self._names: set[str] = set()
        self._at_launch = self._loaded = document.from_dict(settings.started_with or {}, "client")
        self._at_launch.sections = settings.sections
        self._observe = settings.observe
        self._origin = Origin(settings.policies)
        self._last_read = self._last_handled = self._content()
        try:
            loaded = document.from_toml(settings.policies)
            self._check_sections(loaded)
            self._loaded = loaded
        except PolicyError as error:
            self._fall_back(error)

    def _fall_back(self, error: PolicyError) -> None:
        """For a worker that starts while the file has a mistake, and so has no old policies to keep."""
        self._origin.rejected(error)
        unknown = self._settings.started_with is None
        self._loaded, self._observe = self._at_launch, self._settings.observe or unknown
        instead = "only observes" if unknown else "has the policies of the launch"
        LOGGER.error("Until its policy file is mended, process %d %s: %s", os.getpid(), instead, error)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def server(self) -> ServerGuard:
        with self._lock:
            if self._server is None:
                self._server = self._adopt(self._new_server_guard())
            return self._server

    def _new_server_guard(self) -> ServerGuard:
        """A valid file can still need an extra that is missing, which must not stop the program."""
        try:
            return ServerGuard(self._policies("server"))
        except PolicyError as error:
            self._fall_back(error)
        with contextlib.suppress(PolicyError):
            return ServerGuard(self._policies("server"))
        LOGGER.error("The policies of the launch fail too, so process %d's servers only observe", os.getpid())
        return ServerGuard({EVERYTHING: ServerPolicy(enforce=False)})

    def client(self, target: str) -> ClientGuard:
        with self._lock:
            if (guard := self._clients.get(target)) is None:
                guard = ClientGuard(self._policies("client"), name=self._name(target), target=target or None)
                self._adopt(guard)
            self._clients[target] = self._kept[target] = guard
            self._kept.move_to_end(target)
            if len(self._kept) > MOST_TARGETS:
                self._kept.popitem(last=False)
            return guard

    @staticmethod
    def shown(target: str) -> str:
        """A target's query may hold a secret."""
        return checks.shown(target.partition("?")[0], str)

    def _name(self, target: str) -> str:
        """A name labels metrics, so their number is bounded."""
        name = self.shown(target)
        if len(self._names) < MOST_TARGETS:
            self._names.add(name)
        return name if name in self._names else "_OTHER"

    def _adopt(self, guard: _Guard) -> _Guard:
        guard._plans = plans = _PlansThatReportUse(guard._plan_kind, guard._plans.table, guard._plans.states)
        plans.on_use, guard._origin = self._on_use, self._origin
        return guard

    def _policies(self, side: str) -> dict[str, Any]:
        return _in_effect(self._loaded, side, observe=self._observe)

    def _content(self) -> list[str | None]:
        return list(map(_text_of, self._settings.policies))

    def follow_file(self) -> None:
        """Applies an edit once two readings in a row agree, since half of a file can be valid too."""
        before, self._last_read = self._last_read, self._content()
        if self._last_read != before or self._last_read == self._last_handled:
            return
        try:
            loaded = document.from_toml(self._settings.policies)
            if self._content() != before:
                return
            self._apply(loaded)
        except PolicyError as error:
            self._origin.rejected(error)
            LOGGER.error("The old policies stay in force: %s", error)
        else:
            for warning in warnings_about(loaded):
                LOGGER.warning("%s", warning)
        self._last_handled = before

    def catch_up(self) -> None:
        """Applies an edit at once, in a process that has not been following the file."""
        self._last_read = self._content()
        self.follow_file()

    def _check_sections(self, loaded: Document) -> None:
        """A file that is being written is empty for a moment, which must not lift every limit."""
        for side in SIDES:
            loaded.check_replaces(self._loaded, side)
            if side not in loaded.tables and self._loaded.table(side).policies:
                raise PolicyError(loaded.source.message((), document.no_section(side)))

    def _apply(self, loaded: Document) -> None:
        self._check_sections(loaded)
        check_requirements(loaded)
        with self._lock:
            changed = loaded.data != self._loaded.data
            self._loaded, self._observe = loaded, self._settings.observe
            server, clients = self._server, list(self._clients.values())
        if server is not None:
            server._apply(Table(ServerPolicy, self._policies("server")))
        table = Table(ClientPolicy, self._policies("client"))
        for guard in clients:
            guard._apply(table)
        self._origin.loaded(loaded.files, changed=changed)


def _text_of(path: str) -> str | None:
    try:
        return source.read(path)
    except PolicyError:
        return None


def _in_effect(loaded: Document, side: str, *, observe: bool) -> dict[str, Any]:
    table = loaded.table(side)
    if observe:
        kind: Any = table.kind
        table = Table(kind, dict.fromkeys([EVERYTHING, *table.policies], kind(enforce=False))).over(table)
    return table.policies
