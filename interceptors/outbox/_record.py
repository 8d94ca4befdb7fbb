"""An event on its way from `add`'s arguments to a row, and from the row to a Kafka record."""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf.message import Message
from opentelemetry import propagate

from .. import _checks as checks
from .._log import harmless
from ._sql import not_a

ID_HEADER = "x-event-id"
EXPIRES_HEADER = "x-event-expires"

_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
# The value column takes no NULL, so a tombstone is marked in its headers, under a name that `add` refuses.
_TOMBSTONE = {"": None}
_OWN_HEADERS = 100  # bytes, at most, of the id and expiry headers with their values


class EventTooLarge(ValueError):
    """The event is over the outbox's `max_bytes`. Nothing was written."""


class Event(NamedTuple):
    """A row as the relay reads it."""

    position: int
    id: str
    stream: int
    topic: str
    key: bytes | None
    value: bytes
    headers: str
    expires_at: int | None
    failures: int
    created_at: int

    def record_value(self) -> bytes | None:
        return None if not self.value and "" in json.loads(self.headers) else self.value

    def record_headers(self) -> list[tuple[str, str | bytes | None]]:
        headers: list[tuple[str, str | bytes | None]] = [(ID_HEADER, self.id)]
        if self.expires_at is not None:
            headers.append((EXPIRES_HEADER, str(self.expires_at)))
        if self.headers != "{}":
            stored = json.loads(self.headers).items()
            headers += [(name, value.encode("latin-1")) for name, value in stored if name]
        return headers


def row(topic: object, value: object, key: object, headers: object, max_bytes: int) -> dict[str, Any]:
    if not isinstance(topic, str) or not _TOPIC.fullmatch(topic):
        raise checks.wrong("add: topic", topic, "1 to 249 ASCII letters, digits, '.', '_' and '-'")
    if isinstance(value, Message):
        value = value.SerializeToString()
    if not isinstance(value, bytes | bytearray | memoryview | None):
        raise not_a("add: value", value, "bytes or a protobuf message")
    if value is None and key is None:
        raise checks.PolicyError("add: value must be bytes or a protobuf message: a tombstone needs a key")
    payload = b"" if value is None else bytes(value)
    key_bytes = None if key is None else _bytes("add: key", key)
    if key_bytes == b"":  # librdkafka scatters these over the partitions
        raise checks.wrong("add: key", key, "text or bytes that are not empty, or None for no order")
    fields = _headers(headers)
    size = len(payload) + len(key_bytes or b"") + _OWN_HEADERS
    size += sum(len(name.encode()) + len(field) for name, field in fields.items())
    if size > max_bytes:
        raise EventTooLarge(
            f"the event for {topic} has {size:,} bytes with its key and headers, "
            f"over the outbox's max_bytes of {max_bytes:,}"
        )
    stored = {name: field.decode("latin-1") for name, field in fields.items()}
    event_id = uuid.uuid4()
    stream = event_id.bytes if key_bytes is None else topic.encode() + b"\0" + key_bytes
    return {
        "id": str(event_id),
        "stream": int.from_bytes(hashlib.blake2b(stream, digest_size=8).digest(), signed=True),
        "topic": topic,
        "key": key_bytes,
        "value": payload,
        "headers": json.dumps({**_TOMBSTONE, **stored} if value is None else stored),
        "size": size,
        "failures": 0,
    }


def _headers(given: object) -> dict[str, bytes]:
    if given is not None and not isinstance(given, Mapping):
        raise not_a("add: headers", given, "a mapping of names to text or bytes")
    fields = {}
    for name, value in {**(_trace_context() or {}), **(given or {})}.items():
        if not isinstance(name, str) or not name or "\0" in name or name in (ID_HEADER, EXPIRES_HEADER):
            raise checks.wrong(
                "add: a header's name", name, f"text other than {ID_HEADER} and {EXPIRES_HEADER}"
            )
        fields[name] = _bytes(f"add: header {name!r}", value)
    return fields


@harmless
def _trace_context() -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier


def _bytes(setting: str, value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    raise not_a(setting, value, "text or bytes")
