"""Version 1 of what is stored: the key, the fingerprint of a request, and the outcome of a handler."""

from __future__ import annotations

import hashlib
import json
import uuid
from base64 import b64decode, b64encode
from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message


def is_nobody(identity: object) -> bool:
    """What a look-up gives for a caller that it does not know. All such callers would share their answers."""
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


def fingerprint(request: Any, received: bytes) -> str:
    """Equal messages may differ on the wire, as in the order of a map."""
    data = request.SerializeToString(deterministic=True) if isinstance(request, Message) else received
    return hashlib.sha256(data).hexdigest()


class Serialized(bytes):
    """A response that is to go out as it is."""


class Outcome(NamedTuple):
    code: grpc.StatusCode
    details: str = ""
    trailers: tuple[tuple[str, str | bytes], ...] = ()
    response: bytes = b""
    type: str | None = None  # the full name of a protobuf response

    def message(self) -> Any:
        """The response as the handler gave it, where possible, since outer interceptors look at it."""
        try:
            descriptor = descriptor_pool.Default().FindMessageTypeByName(self.type or "")
        except KeyError:
            return Serialized(self.response)
        return message_factory.GetMessageClass(descriptor).FromString(self.response)

    def encode(self) -> bytes:
        trailers = [
            (key, b64encode(value if isinstance(value, bytes) else value.encode()).decode())
            for key, value in self.trailers
        ]
        fields = {"code": self.code.name, "trailers": trailers, "response": b64encode(self.response).decode()}
        return json.dumps(self._asdict() | fields, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> Outcome:
        fields = json.loads(data)
        trailers = tuple(
            (key, b64decode(value) if key.endswith("-bin") else b64decode(value).decode())
            for key, value in fields["trailers"]
        )
        response = b64decode(fields["response"], validate=True)
        return cls(grpc.StatusCode[fields["code"]], fields["details"], trailers, response, fields["type"])
