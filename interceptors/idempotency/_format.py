"""Version 1 of what is stored: the key, the fingerprint of a request, and the outcome of a handler."""

from __future__ import annotations

import functools
import hashlib
import json
import secrets
import sys
import uuid
from base64 import b64decode, b64encode
from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

_ANY = "google.protobuf.Any"
_MOST_NESTED_ANYS = 8


def is_nobody(identity: object) -> bool:
    """Whether `scope` found no identity. All such callers would otherwise share their answers."""
    if isinstance(identity, tuple | list):
        return all(map(is_nobody, identity))
    return identity is None or (isinstance(identity, str | bytes) and not identity)


def _plain(identity: object) -> object:
    if isinstance(identity, str | int):
        return identity
    if isinstance(identity, uuid.UUID):
        return str(identity)
    if isinstance(identity, bytes):
        return {"bytes": identity.hex()}
    if isinstance(identity, tuple | list):
        return [None if part is None else _plain(part) for part in identity]
    kind = type(identity).__name__
    raise TypeError(f"Deduplicator.scope must return str, bytes, int, UUID or a tuple of them, not {kind}")


def stored_key(identity: object, method: str, key: str) -> str:
    """A digest, so that a store holds no credential and no caller's text."""
    if isinstance(identity, bool):
        raise TypeError("Deduplicator.scope must return who the caller is, not a bool")
    return hashlib.sha256(json.dumps([_plain(identity), method, key]).encode()).hexdigest()


def caller_hash(identity: object) -> int:
    """It is salted, so that no caller can choose to be counted as another."""
    return hash(json.dumps(_plain(identity))) % (1 << 32)


def fingerprint(request: Any, received: bytes) -> str:
    """Equal messages may differ on the wire, as in the order of a map."""
    data = request.SerializeToString(deterministic=True) if isinstance(request, Message) else received
    return hashlib.sha256(data).hexdigest()


def canonical_digest(request: Any) -> str | None:
    """16 hex digits that are equal for equal requests, where `fingerprint` may differ. Otherwise None.

    It may differ for an `Any`, which holds bytes as its sender serialized them, and for a proto-plus message.
    """
    if isinstance(request, Message):
        if not _may_hold_any(request.DESCRIPTOR):
            return None
    elif (plus := sys.modules.get("proto.message")) is not None and isinstance(request, plus.Message):
        request = type(request).pb(request)
    else:
        return None
    copy = type(request)()
    copy.CopyFrom(request)
    _repack(copy, _MOST_NESTED_ANYS)
    return hashlib.sha256(copy.SerializeToString(deterministic=True)).hexdigest()[:16]


def new_owner(digest: str | None) -> str:
    """32 hex digits, which start with any `canonical_digest`.

    A record has no other field for that.
    """
    return (digest or secrets.token_hex(8)) + secrets.token_hex(8)


@functools.lru_cache(maxsize=1024)
def _may_hold_any(kind: Descriptor) -> bool:
    seen, todo = set(), [kind]
    while todo:
        if (each := todo.pop()).full_name not in seen:
            seen.add(each.full_name)
            todo += [field.message_type for field in each.fields if field.message_type is not None]
    return _ANY in seen


def _repack(message: Any, levels: int) -> None:
    """Serializes the content of each `Any` of a known type again, deterministically."""
    if message.DESCRIPTOR.full_name == _ANY:
        try:
            inner = _message_class(message.type_url.rpartition("/")[2]).FromString(message.value)
        except (KeyError, TypeError, DecodeError):
            return
        if levels:
            _repack(inner, levels - 1)
        message.value = inner.SerializePartialToString(deterministic=True)
        return
    for field, value in message.ListFields():
        if field.message_type is not None and _may_hold_any(field.message_type):
            is_map = field.message_type.GetOptions().map_entry
            for each in value.values() if is_map else [value] if isinstance(value, Message) else value:
                _repack(each, levels)


def _message_class(name: str) -> type[Message]:
    return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(name))


class Serialized(bytes):
    """A response that is to go out as it is."""


class Outcome(NamedTuple):
    """A record may lack the last two fields."""

    code: grpc.StatusCode
    details: str = ""
    trailers: tuple[tuple[str, str | bytes], ...] = ()
    response: bytes = b""
    type: str | None = None  # the full name of a protobuf response
    # True: this is what gRPC sent. False: it is the handler's, and what gRPC sent is about to replace it.
    # None: it is the handler's, and stays.
    final: bool | None = None
    sent: bytes | None = None  # the response that gRPC sent, if other interceptors changed it

    def message(self) -> Any:
        """The response as the handler gave it, where possible, since outer interceptors look at it."""
        try:
            return _message_class(self.type or "").FromString(self.response)
        except KeyError:
            return Serialized(self.response)

    def encode(self) -> bytes:
        fields = self._asdict() | {
            "code": self.code.name,
            "trailers": [(key, _base64(value)) for key, value in self.trailers],
            "response": _base64(self.response),
            "sent": None if self.sent is None else _base64(self.sent),
        }
        written = {name: value for name, value in fields.items() if value is not None or name == "type"}
        return json.dumps(written, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> Outcome:
        fields = json.loads(data)
        trailers = tuple(
            (key, b64decode(value) if key.endswith("-bin") else b64decode(value).decode())
            for key, value in fields["trailers"]
        )
        code, response = grpc.StatusCode[fields["code"]], b64decode(fields["response"], validate=True)
        sent = b64decode(fields["sent"], validate=True) if "sent" in fields else None
        return cls(code, fields["details"], trailers, response, fields["type"], fields.get("final"), sent)


def _base64(value: str | bytes) -> str:
    return b64encode(value if isinstance(value, bytes) else value.encode()).decode()
