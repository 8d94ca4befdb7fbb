"""Imports the timeouts and retry policies of a gRPC service config.

Many published configs were written for other languages or for code generators, and grpcio rejects them.
They are loaded here with a note for each guess. A note also says where the guards differ from grpcio.

the config has                                it is read as
    MaxAttempts, max_attempts                     maxAttempts, and so for every field
    no maxAttempts                                5
    no retryableStatusCodes, or only OK           no codes, so only a guarded server's refusals are retried
    no backoff settings                           those of Retry()
    maxAttempts or backoffMultiplier of 0         1
    a timeout of "0s"                             none, as in grpcio
    a space, dot or slash at an end of a name     the name without it, unless another entry spells that name
    a name that no method can have                left out
    one name twice, with the same settings        one entry

One name with two sets of settings is refused, as are a value of the wrong kind and a misspelt field. Left out
are retryThrottling, waitForReady, message sizes and perAttemptRecvTimeout, which grpcio ignores too.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _checks as checks
from .._checks import PolicyError
from .._policies.hedge import Hedge
from .._policies.retry import Retry
from . import limits, protos, source, spelling, values
from .document import Difference, Document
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
    "backoffMultiplier": "backoff_multiplier",
    "retryableStatusCodes": "codes",
}
_NOT_IMPORTED = {
    "hedgingPolicy": "is not imported, and grpcio ignores it too. To hedge, pass hedging=True or --hedging",
    "perAttemptRecvTimeout": "is not imported, as grpcio ignores it. To cut attempts, set attempt_timeout",
    "retryThrottling": "is not imported: each method's retry budget limits retries instead",
    "waitForReady": "is not imported: keep it in the channel's config, or pass wait_for_ready to each call",
}
_RETRIES_DIFFER = Difference(
    "unlike grpcio, the guard also retries a guarded server's refusal, and a call that fails after headers "
    "that the caller has not read. It never retries a request stream, gives up at once if a backoff would "
    "outlast the deadline, and applies its retry budget and breaker"
)
_HEDGES_DIFFER = Difference(
    "the guard sends at most one hedge for a unary call, for at most 5% of the calls. An entry for many "
    "methods hedges only those that are declared NO_SIDE_EFFECTS"
)
_STREAMS_DIFFER = Difference(
    "unlike in grpcio, the timeout of an entry for many methods does not end streams. "
    "To limit a stream, name its method"
)


class _Entry(NamedTuple):
    place: Place
    fields: dict[str, Any]
    exact: bool  # whether the name is spelled so that grpcio would match it


def load(config: Mapping[str, Any] | source.Path, *, hedging: bool = False) -> Document:
    """Takes parsed JSON, JSON text, or the path of a file. `hedging` imports `hedgingPolicy` too."""
    name, files = "service config", []
    if isinstance(config, Mapping):
        limits.check_data(name, config)
        data: object = config
    elif isinstance(config, str) and config.lstrip("\ufeff \t\r\n").startswith("{"):
        limits.check_size(name, len(config))
        data = _parse(name, config.removeprefix("\ufeff"))
    else:
        text, name = source.read(config), os.fspath(config)
        data, files = _parse(name, text), [name]
    document = Document(Source(name), files)
    try:
        document.tables["client"] = _Importer(document, hedging).table(data)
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
    limits.check_text(name, text)
    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        near = checks.shown(text[max(0, error.pos - 20) : error.pos + 20])
        fix = "JSON is UTF-8 text with straight double quotes, no comments and no trailing commas"
        raise PolicyError(f"{name}:{error.lineno}: not valid JSON: {error.msg}, near {near}. {fix}") from None
    except PolicyError:
        raise
    except ValueError:
        raise PolicyError(f"{name}: a number is too long") from None


class _Importer:
    def __init__(self, document: Document, hedging: bool) -> None:
        self._fields = ("name", "timeout", "retryPolicy", *(["hedgingPolicy"] if hedging else []))
        self._document = document
        self._notes: dict[tuple[object, str], list[Place]] = {}
        self._found: dict[str, _Entry] = {}

    def table(self, data: object) -> Table:
        top = self._object((), data, ("methodConfig",), quiet=("loadbalancing", "healthcheck"))
        for place, each in _items(("methodConfig",), top.get("methodConfig", [])):
            self._entry(place, each)
        if not self._found:
            self._note((), "no methodConfig names a method, so nothing is imported")
        for key, entry in self._found.items():
            if "timeout" in entry.fields and self._may_cover_streams(key):
                self._note((*entry.place, "timeout"), _STREAMS_DIFFER)
        for (_, text), (first, *more) in self._notes.items():
            if more and not isinstance(text, Difference):
                text += f" (and {len(more)} more like it)"
            self._document.notes.append((first, text))
        found = {key: entry.fields for key, entry in self._found.items()}
        return Table(ClientPolicy, {key: _alone(key, found) for key in found})

    def _note(self, place: Place, text: str) -> None:
        """Generated configs repeat themselves, so a note on the same field of several entries is one note."""
        field = tuple(part for part in place if not isinstance(part, int))
        self._notes.setdefault((field, text), []).append(place)

    def _entry(self, place: Place, data: object) -> None:
        entry = self._object(place, data, self._fields)
        fields: dict[str, Any] = {}
        # grpcio reads a timeout of zero as no timeout. A timeout of years has the same effect.
        seconds = values.duration((*place, "timeout"), entry.get("timeout", 0))
        if seconds > checks.LONGEST:
            self._note((*place, "timeout"), "is over a year, so is read as no timeout")
        elif seconds:
            fields["timeout"] = _checked(place, ClientPolicy, {"timeout": seconds}, entry, {}).timeout
        if "retryPolicy" in entry:
            fields["retry"] = self._retry((*place, "retryPolicy"), entry["retryPolicy"])
        of_a_method = fields
        if "hedgingPolicy" in entry:
            fields["hedge"], retry = self._hedge((*place, "hedgingPolicy"), entry["hedgingPolicy"])
            of_a_method = {"retry": retry, **fields}
        if not entry.get("name"):
            self._note(place, 'has no name, so covers nothing. "name": [{}] covers every method')
        for at, name in _items((*place, "name"), entry.get("name", [])):
            key, exact = self._key(at, name)
            if key is not None:
                self._add(at, key, _Entry(place, of_a_method if "/" in key else fields, exact))

    def _add(self, place: Place, key: str, entry: _Entry) -> None:
        earlier = self._found.get(key)
        if earlier is not None and earlier.exact == entry.exact:
            if earlier.fields != entry.fields:
                where = spelling.place(earlier.place)
                problem = f"{spelling.shown(key)} is named twice, with other settings than in {where}"
                raise Mistake(place, problem, "Keep one of the two")
            self._note(place, "repeats a name with the same settings, which grpcio would reject")
        elif earlier is None or entry.exact:
            self._found[key] = entry

    def _may_cover_streams(self, key: str) -> bool:
        if (service := protos.find_service(key)) is None:
            return "/" not in key
        streams = [each.name for each in service.methods if not protos.is_unary(each)]
        return any(f"{key}/{name}" not in self._found for name in streams)

    def _object(
        self, place: Place, data: object, known: tuple[str, ...], quiet: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Protobuf's JSON allows snake_case, and null for a field that is left out. Go allows any case."""
        if not isinstance(data, Mapping):
            raise must_be(place, "an object", data)
        names = {name.lower(): name for name in (*known, *_NOT_IMPORTED)}
        found: dict[str, Any] = {}
        for written, value in data.items():
            at, folded = (*place, written), spelling.key(written).replace("_", "").lower()
            name = names.get(folded, "")
            if name in found:
                raise Mistake(at, "is given twice")
            if name in known:
                found[name] = value
                if written != name:
                    self._note(at, f"is read as {name}, the only spelling that grpcio knows")
            elif not name and (close := checks.nearest(written, known)):
                raise Mistake(at, "unknown field", f"Did you mean {close}?")
            elif not folded.startswith(quiet):
                self._note(at, _NOT_IMPORTED.get(name, "is not imported"))
        return {name: value for name, value in found.items() if value is not None}

    def _key(self, place: Place, data: object) -> tuple[str | None, bool]:
        """The key for a name, if it can match a method, and whether it is spelled exactly."""
        name = self._object(place, data, ("service", "method"))
        written = name.get("service", ""), name.get("method", "")
        # A name that is not understood must not widen to the whole service, or to everything.
        understood = isinstance(data, Mapping) and all(str(k).lower() in ("service", "method") for k in data)
        if not (understood and all(isinstance(part, str) for part in written)) or (
            written[1] and not written[0]
        ):
            raise must_be(place, '{}, {"service": "pkg.Service"} or that with a "method"', data)
        service, method = (part.strip().strip("./") or part for part in written)
        try:
            key = checked_key(f"{service}/{method}" if method else service or EVERYTHING)
        except PolicyError:
            self._note(place, f"{spelling.shown(data)} is left out, as no method can have that name")
            return None, False
        if service == EVERYTHING:
            self._note(place, '"*" is read as every method. In grpcio it matches none: write {}')
        elif (service, method) != written:
            text = "is read without the spaces, dots or slashes at its ends. In grpcio it matches nothing"
            self._note(place, text)
        return key, (service, method) == written and service != EVERYTHING

    def _hedge(self, place: Place, data: object) -> tuple[Hedge | None, Retry]:
        """Also returns the `Retry` by which a method that is named says that it is safe to repeat."""
        names = {"delay": "hedgingDelay", "max_attempts": "maxAttempts", "codes": "nonFatalStatusCodes"}
        written = self._object(place, data, tuple(names.values()))
        texts = {ours: written[theirs] for ours, theirs in names.items() if theirs in written}
        delay = values.duration((*place, "hedgingDelay"), texts.get("delay", 0))
        attempts, codes = _number(texts.get("max_attempts", 2)), texts.get("codes", [])
        if isinstance(codes, list):
            codes = ["UNAVAILABLE", *(_code(code) for code in codes if not _is_ok(code))]
        attempts = min(attempts, _MOST_ATTEMPTS) if type(attempts) is int else attempts
        retry = _checked(place, Retry, {"max_attempts": attempts, "codes": codes}, texts, names)
        hedge = _checked(place, Hedge, {"delay": delay}, texts, names)
        self._note(place, _HEDGES_DIFFER)
        return hedge if attempts > 1 else None, retry

    def _retry(self, place: Place, data: object) -> Retry:
        written = self._object(place, data, tuple(_RETRY))
        given = {name: _number(value) for name, value in written.items()}
        for name in written.keys() & {"initialBackoff", "maxBackoff"}:
            given[name] = values.duration((*place, name), written[name])
        if isinstance(codes := given.get("retryableStatusCodes"), list):
            given["retryableStatusCodes"] = [_code(code) for code in codes if not _is_ok(code)]
        usual = Retry()
        guesses: dict[str, Any] = {
            "maxAttempts": _MOST_ATTEMPTS,  # Google's generated clients go on until the timeout
            "initialBackoff": min(usual.initial_backoff, given.get("maxBackoff", usual.max_backoff)),
            "maxBackoff": max(usual.max_backoff, given.get("initialBackoff", 0)),
            "backoffMultiplier": usual.backoff_multiplier,
            "retryableStatusCodes": [],
        }
        for name, guess in guesses.items():
            if name not in given:
                given[name] = guess
                text = f"is missing, which grpcio would reject. It is read as {spelling.shown(guess)}"
                self._note((*place, name), text)
            elif given[name] in (0, []) or (name == "maxAttempts" and given[name] == 1):
                if type(given[name]) is int and name in ("maxAttempts", "backoffMultiplier"):
                    given[name] = 1
                text = f"grpcio would reject {spelling.shown(written[name])}"
                self._note((*place, name), f"{text}. It is read as {spelling.shown(given[name])}")
        given["initialBackoff"] = min(given["initialBackoff"], given["maxBackoff"])
        if type(given["maxAttempts"]) is int and given["maxAttempts"] > _MOST_ATTEMPTS:
            self._note((*place, "maxAttempts"), f"is read as {_MOST_ATTEMPTS}, as gRPC reads it")
            given["maxAttempts"] = _MOST_ATTEMPTS
        self._note(place, _RETRIES_DIFFER)
        settings, texts = ({_RETRY[name]: each[name] for name in each} for each in (given, written))
        names = {ours: theirs for theirs, ours in _RETRY.items()}
        retry: Retry = _checked(place, Retry, settings, texts, names)
        return retry


def _number(value: object) -> Any:
    """Protobuf's JSON allows a number in quotes, and 3.0 for 3."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_ok(code: object) -> bool:
    return code in ("OK", "ok") or (type(code) is int and code == 0)


def _checked(
    place: Place, kind: type[Any], settings: dict[str, Any], written: dict[str, Any], names: dict[Any, str]
) -> Any:
    try:
        return values.make(place, kind, settings, written)
    except Mistake as mistake:
        raise Mistake(tuple(names.get(part, part) for part in mistake.place), mistake.text) from None


def _items(place: Place, data: object) -> list[tuple[Place, object]]:
    if not isinstance(data, list | tuple):
        raise must_be(place, "a list", data)
    return [((*place, index), item) for index, item in enumerate(data)]


def _code(code: object) -> object:
    return checks.ERROR_CODES[code - 1] if type(code) is int and 0 < code <= len(checks.ERROR_CODES) else code


def _alone(key: str, found: dict[str, dict[str, Any]]) -> ClientPolicy:
    """gRPC uses the most specific entry alone, so what it leaves out must not come from a wider one."""
    wider = found.get(EVERYTHING, {}) | found.get(key.partition("/")[0], {})
    unset: dict[str, Any] = {"timeout": None, "retry": Retry(), "hedge": None}
    return ClientPolicy(**{name: unset[name] for name in wider} | found[key])
