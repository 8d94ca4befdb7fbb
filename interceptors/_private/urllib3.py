"""What urllib3 and the standard library do not tell of where a body comes from."""

from __future__ import annotations

from typing import Any

from . import lost


def source(raw: Any) -> tuple[Any, Any] | None:
    """The `http.client` response and its socket. None if the body has been read, or needs no connection."""
    if getattr(raw, "connection", None) is None or raw.isclosed():
        return None
    try:
        return raw._original_response, raw._original_response.fp.raw._sock
    except AttributeError:
        lost("urllib3.HTTPResponse._original_response.fp.raw._sock", "a slow body can outlast its deadline")
        return None
