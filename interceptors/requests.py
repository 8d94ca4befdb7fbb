"""A requests adapter that obeys the deadline, and passes it on to the hosts that you name."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from . import _checks as checks
from . import deadline
from ._http import calling, connecting

try:
    import requests
    import urllib3
    from requests.adapters import BaseAdapter, HTTPAdapter
    from urllib3.exceptions import EmptyPoolError, MaxRetryError, ResponseError

    from ._http import requests_body, requests_connect
except ImportError as error:
    message = "interceptors.requests needs the requests extra: pip install requests"
    raise ImportError(message) from error

__all__ = ["DeadlineAdapter"]


# A timeout that the deadline caused is requests' own error, a `requests.Timeout` and a `deadline.Exceeded`.
class _ConnectExceeded(requests.ConnectTimeout, deadline.Exceeded): ...


class _ReadExceeded(requests.ReadTimeout, deadline.Exceeded): ...


class _ConnectionExceeded(requests.ReadTimeout, requests.ConnectionError, deadline.Exceeded): ...


class _ProxyExceeded(requests.Timeout, requests.exceptions.ProxyError, deadline.Exceeded): ...


_EXCEEDED: dict[type, type[requests.Timeout]] = {
    requests.ConnectTimeout: _ConnectExceeded,
    requests.ReadTimeout: _ReadExceeded,
    requests.ConnectionError: _ConnectionExceeded,  # a write's timeout, or a read's after retries
    requests.exceptions.ProxyError: _ProxyExceeded,
    EmptyPoolError: _ConnectExceeded,
}


class _Sending(NamedTuple):
    at: float
    peer: calling.Peer | None
    headers: Any  # to write the time left into before each retry


_SENDING: ContextVar[_Sending | None] = ContextVar("interceptors.requests", default=None)


class _Timeout(urllib3.Timeout):
    """urllib3 asks for each timeout as its phase begins, so that one is given what is left by then."""

    def __init__(self, own: urllib3.Timeout, at: float) -> None:
        super().__init__()
        self._own, self._at = own, at

    def clone(self) -> _Timeout:
        return _Timeout(self._own.clone(), self._at)

    def start_connect(self) -> float:
        return self._own.start_connect()

    @property
    def connect_timeout(self) -> float:
        return calling.capped(self.resolve_default_timeout(self._own.connect_timeout), self._at)

    @property
    def read_timeout(self) -> float:
        return calling.capped(self.resolve_default_timeout(self._own.read_timeout), self._at)


class _InTime(urllib3.Retry):
    """Mixed into an adapter's own retry policy, which counts as used up once the next wait would not fit."""

    _backoff: float | None = None  # it has jitter, so the value that was judged is the one to sleep

    def get_backoff_time(self) -> float:
        return super().get_backoff_time() if self._backoff is None else self._backoff

    def increment(
        self,
        method: Any = None,
        url: Any = None,
        response: Any = None,
        error: Any = None,
        _pool: Any = None,
        _stacktrace: Any = None,
    ) -> Any:
        later = super().increment(method, url, response, error, _pool, _stacktrace)
        if (sending := _SENDING.get()) is not None:
            later._backoff = later.get_backoff_time()
            asked = later.get_retry_after(response) if response and later.respect_retry_after_header else None
            if calling.is_due(sending.at - (asked or later._backoff)):
                status = getattr(response, "status", None)
                reason = error or ResponseError(f"status {status}, and no time is left for a retry")
                raise MaxRetryError(_pool, url, reason) from reason
        return later

    def sleep(self, response: Any = None) -> None:
        super().sleep(response)
        if (sending := _SENDING.get()) is not None and sending.peer is not None:
            sending.peer.write(sending.headers, sending.at)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled session gets the policy back as it was given."""
        return type(self).__bases__[1], (), vars(self)


class DeadlineAdapter(BaseAdapter):
    """Caps every request and its retries by the time left less `margin`. Only `hosts` get the headers.

    It wraps `adapter`, or else an `HTTPAdapter` made from `options` such as `max_retries`.
    """

    def __init__(
        self,
        adapter: BaseAdapter | None = None,
        *,
        hosts: Iterable[str] = (),
        margin: checks.Duration = 0.005,
        **options: Any,
    ) -> None:
        super().__init__()
        self._rules = calling.Rules("DeadlineAdapter", hosts, margin)
        if checks.optional("DeadlineAdapter.adapter", adapter, BaseAdapter) is not None and options:
            raise checks.wrong(
                "DeadlineAdapter's options", sorted(options), "given to the adapter that it wraps"
            )
        self._adapter = adapter or HTTPAdapter(**options)

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        url = urllib3.util.parse_url(request.url or "")
        peer = self._rules.named(url.scheme or "", url.host or "", url.port)
        at, sent = self._rules.ends_at(_ConnectExceeded), request
        if peer is not None:  # on a copy: a redirect is built from the original, and may lead to any host
            peer.write((sent := request.copy()).headers, at)
        token = _SENDING.set(None if at is None else _Sending(at, peer, sent.headers))
        ends_at = connecting.ENDS_AT.set(at)
        try:
            timeout = timeout if at is None else self._capped(timeout, at)
            response = self._adapter.send(
                sent, stream=stream, timeout=timeout, verify=verify, cert=cert, proxies=proxies
            )
        except (requests.ConnectionError, requests.Timeout, EmptyPoolError) as error:
            if at is None or not calling.is_due(at) or (kind := _EXCEEDED.get(type(error))) is None:
                raise
            raise kind("the deadline passed", request=request) from error
        finally:
            _SENDING.reset(token)
            connecting.ENDS_AT.reset(ends_at)
        # Digest authentication sends its second request through `connection`.
        vars(response).update(request=request, connection=self)
        if peer is not None:
            peer.read(response.headers)
        if at is not None:
            requests_body.bound(response, at)
        return response

    def _capped(self, timeout: Any, at: float) -> Any:
        if not isinstance(timeout, urllib3.Timeout):
            connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
            timeout = urllib3.Timeout(connect=connect, read=read)
        capped, adapter = _Timeout(timeout, at), self._adapter
        if not isinstance(adapter, HTTPAdapter):
            return capped.connect_timeout, capped.read_timeout
        requests_connect.bound(adapter)
        if not isinstance(adapter.max_retries, _InTime):
            own: Any = urllib3.Retry.from_int(adapter.max_retries)
            policy = object.__new__(requests_body.mixed(_InTime, own.__class__))
            vars(policy).update(vars(own))
            adapter.max_retries = policy
        return capped

    def close(self) -> None:
        self._adapter.close()
