"""A caller's requests, as later attempts of its call need them."""

from __future__ import annotations

import copy
from typing import Any


def copy_of(request: Any) -> Any:
    """A caller may reuse a request that it has passed, or change a response."""
    if type(request) is bytes:
        return request
    try:
        copier = getattr(request, "__deepcopy__", None)  # as a protobuf has. It is far quicker to call
        return copy.deepcopy(request) if copier is None else copier({})
    except Exception:  # with a serializer of the caller's own, it may be any object
        return request


class Requests:
    """The requests of a stream-stream call under `Resume`, which go to one attempt after another.

    Such a call is resumed only while it has sent exactly one, which `Resume.function` replaces. Of any later
    one, nothing tells whether the server has acted on it.
    """

    first: Any = None
    sent = 0  # given to gRPC
    _turn = 0  # of the feed that may take them
    _on_hold = False

    def feed(self, first: Any) -> Any:
        """An attempt's iterator: `first` unless it is None, and then what the caller has yet to send.

        The last attempt must be over, since its iterator now ends, which a server would act on.
        """
        raise NotImplementedError

    def hold(self) -> bool:
        """Keeps further requests for the next attempt. False if more than one has been sent."""
        self._on_hold = self.sent == 1
        return self._on_hold

    def _count(self, request: Any) -> None:
        self.first = None if self.sent else copy_of(request)
        self.sent += 1
