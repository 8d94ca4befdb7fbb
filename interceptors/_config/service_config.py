"""Imports the timeouts and retry policies of a gRPC service config."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from .. import _checks as checks
from .._checks import PolicyError
from .._policies.retry import Retry
from . import source, spelling, values
from .document import Document
from .policy import ClientPolicy
from .source import Source
from .spelling import Place
from .table import EVERYTHING, Table, checked_key
from .values import Mistake, must_be

_MOST_ATTEMPTS = 5  # gRPC reads any more as this many
_RETRY = {
    "maxAttempts": "max_attempts",
    "initialBackoff": "initial_backoff",
    "maxBackoff": "max_backoff",
    "perAttemptRecvTimeout": "attempt_timeout",
    "retryableStatusCodes": "codes",
}


def load(config: Mapping[str, Any] | source.Path) -> Document:
    """Takes parsed JSON, JSON text, or the path of a file."""
    name = "service config"
    if isinstance(config, Mapping):
        data: object = config
    elif isinstance(config, str) and config.lstrip("\ufeff \t\r\n").startswith("{"):
        data = _parse(name, config.removeprefix("\ufeff"))
    else:
        text, name = source.read(config), os.fspath(config)
        data = _parse(name, text)
    document = Document(Source(name))
    try:
        document.tables["client"] = _Importer(document).table(data)
    except Mistake as mistake:
        raise PolicyError(document.source.message(mistake.place, mistake.text)) from None
    return document


def _parse(name: str, text: str) -> object:
    def once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found:
                raise PolicyError(f"{name}: {spelling.shown(key)} is given twice in one object")
            found[key] = value
        return found

    if not text.strip():
        raise PolicyError(f"{name}: the file is empty")
    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        near = checks.shown(text[max(0, error.pos - 20) : error.pos + 20])
        fix = "JSON is UTF-8 text with straight double quotes, no comments and no trailing commas"
        raise PolicyError(f"{name}:{error.lineno}: not valid JSON: {error.msg}, near {near}. {fix}") from None
    except PolicyError:
        raise
    except (ValueError, RecursionError):
        raise PolicyError(f"{name}: a value is too long or too deeply nested") from None


class _Importer:
    def __init__(self, document: Document) -> None:
        self._notes = document.notes

    def table(self, data: object) -> Table:
        top = self._object((), data, ("methodConfig",), quiet=("loadBalancing", "healthCheck"))
        found: dict[str, dict[str, Any]] = {}
        for place, each in _items(("methodConfig",), top.get("methodConfig", [])):
            entry = self._object(place, each, ("name", "timeout", "retryPolicy"))
            fields: dict[str, Any] = {}
            if "timeout" in entry:
                timeout = {"timeout": values.duration((*place, "timeout"), entry["timeout"])}
                fields["timeout"] = _checked(place, ClientPolicy, timeout, entry, {}).timeout
            if "retryPolicy" in entry:
                fields["retry"] = self._retry((*place, "retryPolicy"), entry["retryPolicy"])
            if not entry.get("name"):
                self._notes.append(
                    (place, 'has no name, so covers nothing. "name": [{}] covers every method')
                )
            for at, name in _items((*place, "name"), entry.get("name", [])):
                if (key := self._key(at, name)) in found:
                    raise Mistake(at, f"{spelling.shown(key)} is named twice")
                found[key] = fields
        if not found:
            self._notes.append(((), "no methodConfig names a method, so nothing is imported"))
        return Table(ClientPolicy, {key: _alone(key, found) for key in found})

    def _object(
        self, place: Place, data: object, known: tuple[str, ...], quiet: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Protobuf's JSON allows each name in snake_case too, and null for a field that is left out."""
        if not isinstance(data, Mapping):
            raise must_be(place, "an object", data)
        found = {}
        for written, value in data.items():
            name = re.sub(r"_([a-z])", lambda part: part[1].upper(), spelling.key(written))
            if name in found:
                raise Mistake((*place, written), "is given twice")
            if name in known:
                found[name] = value
            elif close := checks.nearest(name, known):
                raise Mistake((*place, written), "unknown field", f"Did you mean {close}?")
            elif not name.startswith(quiet):
                self._notes.append(((*place, written), "is not imported"))
        return {name: value for name, value in found.items() if value is not None}

    def _key(self, place: Place, data: object) -> str:
        name = self._object(place, data, ("service", "method"))
        service, method = name.get("service", ""), name.get("method", "")
        allowed = '{}, {"service": "pkg.Service"} or that with a "method"'
        # A name that is not understood must not widen to the whole service, or to everything.
        understood = isinstance(data, Mapping) and data.keys() <= {"service", "method"}
        if not (understood and isinstance(service, str) and isinstance(method, str)) or (
            method and not service
        ):
            raise must_be(place, allowed, data)
        try:
            return checked_key(f"{service}/{method}" if method else service or EVERYTHING)
        except PolicyError:
            raise must_be(place, "spelled as in the proto, in ASCII with no spaces", data) from None

    def _retry(self, place: Place, data: object) -> Retry:
        written = self._object(place, data, (*_RETRY, "backoffMultiplier"))
        for name in ("maxAttempts", "retryableStatusCodes"):
            if name not in written:
                raise Mistake(place, f"{name} is missing")
        if written.pop("backoffMultiplier", 2) not in (2, "2"):
            self._notes.append(((*place, "backoffMultiplier"), "is not imported: backoff always doubles"))
        settings = {_RETRY[name]: value for name, value in written.items()}
        for name in ("initialBackoff", "maxBackoff", "perAttemptRecvTimeout"):
            if name in written:
                settings[_RETRY[name]] = values.duration((*place, name), written[name])
        if "initial_backoff" in settings and "max_backoff" in settings:
            settings["initial_backoff"] = min(settings["initial_backoff"], settings["max_backoff"])
        attempts = settings["max_attempts"]
        if isinstance(attempts, str) and re.fullmatch("[0-9]{1,9}", attempts):
            attempts = int(attempts)
        if isinstance(attempts, float) and attempts.is_integer():
            attempts = int(attempts)
        if isinstance(attempts, int) and attempts > _MOST_ATTEMPTS:
            self._notes.append(((*place, "maxAttempts"), f"is read as {_MOST_ATTEMPTS}, as gRPC reads it"))
            attempts = _MOST_ATTEMPTS
        settings["max_attempts"] = attempts
        if isinstance(settings["codes"], list):
            settings["codes"] = [_code(code) for code in settings["codes"]]
        names = {ours: theirs for theirs, ours in _RETRY.items()}
        retry: Retry = _checked(place, Retry, settings, {_RETRY[n]: v for n, v in written.items()}, names)
        return retry


def _checked(
    place: Place, kind: type[Any], settings: dict[str, Any], written: dict[str, Any], names: dict[Any, str]
) -> Any:
    try:
        return values.make(place, kind, settings, written)
    except Mistake as mistake:
        text = mistake.text.replace("Write false", "Leave it out")
        raise Mistake(tuple(names.get(part, part) for part in mistake.place), text) from None


def _items(place: Place, data: object) -> list[tuple[Place, object]]:
    if not isinstance(data, list | tuple):
        raise must_be(place, "a list", data)
    return [((*place, index), item) for index, item in enumerate(data)]


def _code(code: object) -> object:
    return checks.ERROR_CODES[code - 1] if type(code) is int and 0 < code <= len(checks.ERROR_CODES) else code


def _alone(key: str, found: dict[str, dict[str, Any]]) -> ClientPolicy:
    """gRPC uses the most specific entry alone, so what it leaves out must not come from a wider one."""
    wider = found.get(EVERYTHING, {}) | found.get(key.partition("/")[0], {})
    unset: dict[str, Any] = {"timeout": None, "retry": Retry()}
    return ClientPolicy(**{name: unset[name] for name in wider} | found[key])
