"""The deadline of an inbound HTTP request, and the answer to an error that leaves its handler."""

from __future__ import annotations

import logging
import math
import time
from http import HTTPStatus
from typing import Any, NamedTuple

from .. import _checks as checks
from .. import _headers, _sdks, deadline
from .._log import sparingly
from .._refusals import Failure
from .._request import Habits, Request
from .._scope import EMPTY, Owner, Scope, current

# Proxies repeat a request that gets 503, and the handler may have had an effect.
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")
_BODIES = {
    HTTPStatus.SERVICE_UNAVAILABLE: b"A service that this request needs is not available.\n",
    HTTPStatus.GATEWAY_TIMEOUT: b"The deadline of this request has passed.\n",
}


class Settings:
    def __init__(
        self,
        timeout: checks.Duration | None,
        inherit: bool,
        max_clock_skew: checks.Duration,
        trust_priority: bool,
    ) -> None:
        self._timeout = checks.optional_seconds("DeadlineMiddleware.timeout", timeout)
        self._inherit = checks.flag("DeadlineMiddleware.inherit", inherit)
        self._habits = Habits()
        self._reader = _headers.Reader(
            "DeadlineMiddleware",
            max_clock_skew=checks.seconds("DeadlineMiddleware.max_clock_skew", max_clock_skew, zero=True),
            trust_priority=checks.flag("DeadlineMiddleware.trust_priority", trust_priority),
        )

    def read(self, headers: Any, owner: Owner) -> tuple[Scope, list[tuple[str, str]]]:
        """The request's scope, which lasts until `owner` finishes, and the headers to add to its response."""
        outer, request = current(), Request()
        request.arrived, request.habits = time.monotonic(), self._habits
        scope, stamp = self._reader.read(headers if self._inherit else None, request)
        if self._timeout is not None:
            scope = scope.until(time.monotonic() + self._timeout, "local")
        afterwards = None if outer is EMPTY else outer
        owned = scope.replace(owner=owner, afterwards=afterwards, request=outer.request or request)
        return owned, [(_headers.SERVER_CLOCK, stamp)] if stamp else []


class Answer(NamedTuple):
    status: HTTPStatus
    headers: list[tuple[str, str]]
    body: bytes


def answer_to(error: BaseException, method: str | None) -> Answer | None:
    """504 for a timeout, and 503 for an outage or a refusal. None leaves the error to the framework."""
    causes = _causes(error)
    outages = [each for each in causes if isinstance(each, Failure) and each.code != "DEADLINE_EXCEEDED"]
    if None in causes or (outages and method not in _IDEMPOTENT):
        return None
    status = HTTPStatus.SERVICE_UNAVAILABLE if outages else HTTPStatus.GATEWAY_TIMEOUT
    body = _BODIES[status]
    headers = [("content-type", "text/plain"), ("content-length", str(len(body)))]
    if outages:
        topic = ("http outage", outages[0].code)
        sparingly(topic, logging.WARNING, "An HTTP request is answered 503: %s", checks.shown(error))
        if (wait := max(each.pushback or 0 for each in outages)) > 0:
            headers.append(("retry-after", str(math.ceil(wait))))
    return Answer(status, headers, b"" if method == "HEAD" else body)


def _causes(error: BaseException) -> list[Failure | deadline.Exceeded | None]:
    """One for each error of a group. None stands for one that is neither a timeout nor an outage."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for each in error.exceptions for cause in _causes(each)]
    for layer in _sdks.layers(error):
        if isinstance(layer, deadline.Exceeded):
            return [layer]
        if (failure := Failure.of(layer, None)) is not None and failure.outage:
            return [failure]
    return [None]
