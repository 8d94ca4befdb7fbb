"""Reads PEM files for either end of a status call. gRPC itself would only say that it cannot connect."""

from __future__ import annotations

import ssl
from pathlib import Path

from .._checks import PolicyError


def _read(setting: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise PolicyError(f"{setting}: {path} cannot be read: {error.strerror}") from None


def authorities(setting: str, path: str) -> bytes:
    data = _read(setting, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise PolicyError(f"{setting}: {path} must hold certificates in PEM") from None
    return data


def identity(prefix: str, certificate: str, key: str) -> tuple[bytes, bytes]:
    """The key and the certificate, whose settings are named `prefix` and then `key` or `cert`."""
    pair = _read(f"{prefix}key", key), _read(f"{prefix}cert", certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        files = f"{prefix}cert ({certificate}) and {prefix}key ({key})"
        raise PolicyError(f"{files} must be a certificate and its own key, in PEM with no password") from None
    return pair
