"""Every reliance on grpcio's experimental or private behaviour, and what happens if it changes.

tests/integration/test_grpcio_facts.py and tests/client pin each of them.

- A handler function's `experimental_thread_pool` chooses its pool (`direct`). If it is ignored, calls reach
  the server's own pool, where the cap still holds and a warning names `guard.executor`.
- A handler function's `experimental_non_blocking` gives it a third argument (`direct`). If it is ignored, the
  handler is called with two, as it would be with no guard.
- Generated stubs pass `_registered_method` to a channel. Guarded channels pass on whatever they are given.
- An intercepted aio call reads `_done_writing_flag` from the call that an interceptor returns. Ours pass
  every attribute that they lack on to grpcio's own call.
- Beneath an interceptor's own response iterator, that call must be grpcio's private `StreamStreamCall`
  (`passes_for_a_bidi_call`). If ours stops passing for one, `write` raises TypeError there.
- An aio channel has a `_loop` (`loop_of`). If it goes, stubs must be made on the channel's loop. It lists its
  interceptors (`interceptors_of`); if not, a call under the official instrumentation gets two client spans.
- A channel keeps its target as `_target`, or in its `_channel` (`target_of`). If not, spans of calls through
  `guard.intercept` have no `server.address`.
- A newer aio channel keeps its calls alive with `_register_call`, and an older one lets the collector cancel
  a dropped stream (`DROPPING_CANCELS`). If the name goes, a stream that is read and dropped is cancelled.
  The task that reads its request iterator is its `UPLOAD_TASK`. If not, an older grpcio's upload is cut too.
- An intercepted aio call has an `INTERCEPTORS_TASK`. Only an older grpcio needs it watched, so that an
  attempt ends when an interceptor beneath the guard crashes.
- An aio unary call has a `_cython_call`, whose done callbacks take no argument and so make no reference
  cycle. If either name goes, the public method is used, and each call is left to the collector.
- An aio multicallable with no `_interceptors` (`sends_directly`) only iterates over metadata that is not a
  sequence, which saves making an `aio.Metadata`. If either name goes, it is given one.
- A sync channel's `_channel` tells its connectivity at once (`connectivity_of`), where `subscribe` takes a
  thread for each channel and lags. If it goes, `guard.channel` raises RuntimeError when it is made.
  So does an aio channel's (`connectivity_code_of`). If not, each call asks by `get_state`.
- A sync channel with no interceptor is of a class in `grpc._channel` (`is_plain_channel`). If that moves,
  futures that wake together take a thread each.
- A wrapper keeps a sync channel as `_channel`, and an aio multicallable has `_interceptors`. If not, hellos
  and pings pass through the program's interceptors (`beneath_interceptors`, `without_interceptors`).
- An older grpcio does a sync channel's I/O only while a thread waits in it, or else every 5 s. So one thread
  waits (`await_change`) while a replica is not connected.
- A closed channel raises with a fixed text (`is_closed_channel`). If it changes, a call that was waiting
  raises that error. A locally cancelled aio call has fixed details (`is_local_cancellation`). If they change,
  it counts as cancelled by the server, which is retried only if `Retry.codes` lists CANCELLED.
- A status that comes with no headers is first reported as empty headers, less than `STATUS_LAG` before it.
  If it takes longer, a stream whose caller has read those headers is not retried.
- Programs catch a sync call's error by its private class, and read its `_state`, so our own errors have both
  (`SyncError`). A class that goes is left out.
- An error keeps its details in `_details` or `_state` (`set_details`). If not, a timeout does not name the
  policy that set it.
- A sync server runs each call in a new `contextvars.Context`. If it stopped, a guarded call would still
  replace the deadline that the last one left on its thread.
- A message that cannot be serialized or parsed, a request over the channel's size limit, a request iterator
  or call credentials that raise, and invalid metadata each fail with a fixed text (`is_callers_fault`). If
  one changes, such failures count toward the breaker like a server's.
- A write that fails on an aio call sets a status with a fixed text (`is_failed_write`), which the server's
  own replaces if it comes later. If either changes, the caller sees that INTERNAL, as with no guard.
- A sync server uses only `submit` of a pool, and calls it on the thread that has just run the interceptors.
  If the thread changed, `guard.executor` would run every call on its own threads, and the cap still hold.
- `submit` is given grpcio's own event and state of the call (`sync_call`). They tell its deadline and peer,
  and `_abort` refuses it on the spot. If not, calls are admitted on the server's threads, as when an outer
  interceptor hides ours.
- A sync context has that event and state too, so a stream can be given a status while its handler is blocked
  (`end_call`). If not, the stream ends with CANCELLED.
- The context of a plain `def` handler on an aio server holds the async one (`async_context`). If not, a
  thread sends the status of a stream that is cut.
- An aio server notes that it has sent the headers only once that send is over. Until then a status fails, and
  the call never ends. `set_compression` raises from then on (`headers_sent`). If it stops raising, an aio
  stream that has responded may not be cut.
- A sync call's state tells whether a status has been sent (`status_sent`), and takes a subclass that keeps
  later changes out (`fix_status`). If not, a repeat under an idempotency key gets the handler's own outcome,
  which outer interceptors then treat as they would a first answer.
- A server holds its interceptors in a list or a tuple (`interceptors_of_server`). If not, a drain marks the
  answers and cuts the streams of every server that has the guard.
- A sync server lists its open RPCs, and an aio server runs each in a task of a known name (`has_open_rpcs`).
  If the first changes, a silent connection holds up a drain. If the second does, a drain gives the last
  responses only a second to be sent.
- A sync server's pool is a local variable of the function that runs the interceptors (`servers_pool`). If
  not, calls are admitted on its threads too.
- An aio call's task holds its state, which holds the server and its pool, and makes a context (`aio_call`).
  If not, a plain `def` handler's call is admitted with no deadline, and all peers count as one.
- A sync context's experimental `code` and `trailing_metadata` give what the handler set (`status_set`). If
  they go, a handler's status and trailers are left as they are, and telemetry knows only whether it raised.
- A sync context's `_state` has those, and whether the call is active (`is_untouched`). If not, the context is
  asked, which is slower.
- A sync context's `time_remaining` is over `NO_DEADLINE` with none. The documented None means the same.
- A sync server lets go of a handler that it never calls. If it did not, such a call would go unreported.
- An aio server awaits its first interceptor from compiled code, which has no frame (`is_outermost`). If that
  changes, every refusal waits for its request and keeps its method's shape, as under an outer interceptor.
- An aio server runs the interceptors and the handler in one task, which ends with the call. It then frees
  the call, so `peer` is asked only on the loop and before that. If the interceptors get a task of their own
  (`handed_on`), the handler still runs under its cap.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import pkgutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import grpc
from grpc import aio

from . import lost

_Class = TypeVar("_Class", bound=type)


def _find(path: str, ability: str) -> Any:
    """A private module of grpcio's, or with a colon a name in one. None if it has gone."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        lost(path, ability)
        return None


_ON_A_WORKER = "a sync server's calls wait on its threads, and a stream that is cut ends with CANCELLED"
_server = _find("grpc._server", _ON_A_WORKER)
_KNOWS_STATE = _server is not None and all(
    _find(f"grpc._server:{name}", _ON_A_WORKER) for name in ("_RPCState", "_abort", "_is_rpc_state_active")
)
_NOT_CAUGHT = "code that catches this class, or reads an error's _state, misses a guard's own errors"
_SYNC_ERRORS = [
    _find(f"grpc._channel:{name}", _NOT_CAUGHT)
    for name in ("_InactiveRpcError", "_MultiThreadedRendezvous", "_SingleThreadedRendezvous")
]
_CLIENT_STATE = _find("grpc._channel:_RPCState", _NOT_CAUGHT)
_UNREAD = "a plain def handler's waiting call has no deadline or peer, and waits in the executor's order"
_AIO_CONTEXT = _find("grpc._cython.cygrpc:_ServicerContext", _UNREAD)
_AIO_BIDI_CALL = _find("grpc.aio._call:StreamStreamCall", "write fails beneath an interceptor's own iterator")
_AIO_UNARY_CALL = _find("grpc.aio._call:UnaryUnaryCall", "an aio call is left to the garbage collector")
_AIO_UNARY = _find("grpc.aio._channel:UnaryUnaryMultiCallable", "an aio call's metadata takes longer to send")

NO_DEADLINE = 1e9  # a sync server reports none as about 9e18 seconds
UNKNOWN: Any = object()
UPLOAD_TASK = "_async_request_poller"
INTERCEPTORS_TASK = "_interceptors_task"
STATUS_LAG = 0.025
DROPPING_CANCELS = not hasattr(getattr(getattr(aio, "_channel", None), "Channel", None), "_register_call")

_CALLERS_FAULTS = (
    "Exception serializing request!",
    "Exception deserializing request!",
    "Exception deserializing response!",
    "Exception iterating requests!",
    "Invalid metadata",
    "CLIENT: Sent message larger than max",
    "Getting metadata from plugin failed",
)
_CONNECTIVITY = {state.value[0]: state for state in grpc.ChannelConnectivity}
_FAILED_WRITE = "Internal error from Core"
_LOCAL_CANCELLATIONS = ("Locally cancelled by application!", "Cancelled upon garbage collection!")
_CLOSED_CHANNEL = ("Cannot invoke RPC", "Channel is closed")


class SyncError(*filter(None, _SYNC_ERRORS), grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[misc,type-arg]
    """Caught by whatever catches grpcio's own error for a blocking call, a future or a stream."""

    def __del__(self) -> None:
        """There is no rpc to cancel."""

    def _next(self) -> Any:
        return next(self)

    @property
    def _state(self) -> Any:
        trailers: Any = self.trailing_metadata()
        return _CLIENT_STATE and _CLIENT_STATE((), (), trailers, self.code(), self.details())


def set_details(error: Any, details: str) -> None:
    if hasattr(error, "_details"):
        error._details = details
    elif hasattr(error, "_state"):
        error._state.details = details


def direct(wrapper: Any, behavior: object, pool: ThreadPoolExecutor | None) -> None:
    """Has grpcio run `wrapper` as it would run `behavior`, but on `pool` if one is given."""
    wrapper.experimental_thread_pool = pool or getattr(behavior, "experimental_thread_pool", None)
    wrapper.experimental_non_blocking = getattr(behavior, "experimental_non_blocking", False)


def own_pool(behavior: object) -> ThreadPoolExecutor | None:
    pool = getattr(behavior, "experimental_thread_pool", None)
    return pool if isinstance(pool, ThreadPoolExecutor) else None


def servers_pool() -> Executor | None:
    """The pool that was given to `grpc.server`. To be asked from an interceptor."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "grpc._server":
        frame = frame.f_back
    if frame is None:  # it is not grpcio that runs the interceptors
        return None
    while frame is not None and "thread_pool" not in frame.f_code.co_varnames:
        frame = frame.f_back
    pool: Executor | None = frame and frame.f_locals.get("thread_pool")
    if pool is None:
        lost("grpc._server's thread_pool", _ON_A_WORKER)
    return pool


def _held(holder: object, kind: str) -> Any:
    """The field of this type. The fields of a compiled class have no names."""
    return next((each for each in gc.get_referents(holder) if type(each).__name__ == kind), None)


def aio_call(task: asyncio.Task[Any]) -> tuple[Any, Executor | None] | None:
    """For an aio server's interceptor: a context that tells the deadline and the peer, and the pool."""
    states = (_held(each, "RPCState") for each in gc.get_referents(task.get_coro()))
    try:
        context = _AIO_CONTEXT(state := next(filter(None, states)), None, None, None)
    except (StopIteration, TypeError):
        lost("an aio server's RPCState", _UNREAD)
        return None
    pools = (each for each in gc.get_referents(_held(state, "AioServer")) if hasattr(each, "submit"))
    return context, next(pools, None)


class SyncCall:
    """A sync server's call that no worker has taken, and which so has no context."""

    __slots__ = ("_event", "_state", "is_wrapped")

    def __init__(self, event: Any, state: Any, is_wrapped: bool) -> None:
        self.is_wrapped = is_wrapped  # by an outer interceptor
        self._event = event
        self._state = state

    def time_remaining(self) -> float | None:
        left: float = self._event.call_details.deadline - time.time()
        return None if left > NO_DEADLINE else max(left, 0.0)

    def peer(self) -> str:
        peer: bytes = self._event.call.peer()
        return peer.decode(errors="replace")

    def is_active(self) -> bool:
        return bool(_server._is_rpc_state_active(self._state))

    def abort(self, code: grpc.StatusCode, details: str, trailers: Any) -> bool:
        """False if grpcio would not do it."""
        state = self._state
        try:
            with state.condition:
                state.trailing_metadata = trailers
                _server._abort(state, self._event.call, code.value[0], details.encode())
        except Exception:
            lost("grpc._server._abort", "a sync server's refusal takes a thread, and waits for the request")
            return False
        return True


def sync_call(arguments: tuple[Any, ...], ours: type) -> SyncCall | None:
    """From the arguments of `submit`. `ours` is the class of our handler."""
    if len(arguments) < 4 or not _KNOWS_STATE:
        return None
    _, event, state = arguments[:3]
    known = isinstance(state, _server._RPCState) and hasattr(event, "call_details") and hasattr(event, "call")
    if not known:
        lost("the call's state among the arguments of submit", _ON_A_WORKER)
        return None
    return SyncCall(event, state, type(arguments[3]) is not ours)


def end_call(context: Any, code: grpc.StatusCode, details: str, trailers: Any) -> None:
    """Ends a sync server's call from any thread. To its handler, the caller seems to have cancelled."""
    try:
        state, event, cancelled = context._state, context._rpc_event, _server._CANCELLED
        with state.condition:
            if _server._is_rpc_state_active(state):
                state.code, state.details, state.trailing_metadata = None, None, trailers
                _server._abort(state, event.call, code.value[0], details.encode())
                state.client = cancelled  # or grpcio would send a second status, and wait for it for ever
                state.condition.notify_all()
    except Exception:
        lost("a sync context's _state", "a stream that is cut ends with CANCELLED")
        context.cancel()


def status_sent(context: Any) -> bool:
    """Whether a sync server has sent the call's status. It sends none once the caller has left."""
    try:
        return bool(context._state.statused)
    except AttributeError:
        lost("a sync call's statused", "a repeat under an idempotency key gets the handler's own outcome")
        return False


class _FixedStatus(getattr(_server, "_RPCState", object)):  # type: ignore[misc]
    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("code", "details"):
            super().__setattr__(name, self.with_trailers(value) if name == "trailing_metadata" else value)


def fix_status(context: Any, code: grpc.StatusCode, details: str, with_trailers: Any) -> None:
    """Gives a sync call a status that nothing can change. Trailers pass through `with_trailers`."""
    if _KNOWS_STATE and type(state := getattr(context, "_state", None)) is _server._RPCState:
        vars(state).update(code=code, details=details.encode(), with_trailers=with_trailers)
        state.__class__ = _FixedStatus


def async_context(plain: object) -> Any:
    """The context beneath that of an aio server's plain `def` handler, or None."""
    return _held(plain, "_ServicerContext")


def headers_sent(context: Any) -> bool:
    """Of an aio call that is about to be ended, since asking turns its compression off."""
    try:
        context.set_compression(grpc.Compression.NoCompression)
    except RuntimeError:
        return True
    return False


def interceptors_of_server(server: object) -> list[object]:
    """Of a sync or an aio server. It may list other objects too."""
    pipeline = getattr(getattr(server, "_state", None), "interceptor_pipeline", None)
    held = [getattr(pipeline, "interceptors", None), *gc.get_referents(getattr(server, "_server", None))]
    return [each for field in held if isinstance(field, list | tuple) for each in field]


def has_open_rpcs(server: object) -> bool:
    """One is open until its response has been sent. For an aio server, those of its loop's others count."""
    if not isinstance(server, aio.Server):
        if (states := getattr(getattr(server, "_state", None), "rpc_states", None)) is None:
            lost("a sync server's rpc_states", "a silent connection holds up a drain")
        return states is None or bool(states)
    names = (getattr(task.get_coro(), "__name__", None) for task in asyncio.all_tasks())
    return "_handle_exceptions" in names


def status_set(context: Any) -> tuple[Any, Any]:
    """The code and the trailers that a sync handler has set. The trailers may be UNKNOWN."""
    try:
        return context.code(), context.trailing_metadata()
    except (AttributeError, NotImplementedError):
        return None, UNKNOWN


def is_untouched(context: Any) -> bool:
    """True only for an active sync call with no code or trailers. Unlike a context, it takes no lock."""
    try:
        if type(context) is not _server._Context or (state := context._state).code is not None:
            return False
        return not (state.trailing_metadata or state.statused or state.client is _server._CANCELLED)
    except AttributeError:
        return False


def is_outermost() -> bool:
    """Whether the aio server's interceptor that asks is awaited by grpcio, and not by another interceptor."""
    awaiter = sys._getframe(1).f_back
    return awaiter is None or not awaiter.f_code.co_flags & inspect.CO_COROUTINE


def handed_on(task: asyncio.Task[Any]) -> bool:
    """Whether the ended task that ran an aio server's interceptor left its handler for another to run."""
    return not task.cancelled() and task.exception() is None and task.result() is not None


def is_callers_fault(error: Any) -> bool:
    return hasattr(error, "details") and str(error.details()).startswith((*_CALLERS_FAULTS, _FAILED_WRITE))


def is_too_large(error: Any) -> bool:
    """A message was over a size limit, at either end. Its status is that of an overload."""
    return hasattr(error, "details") and "message larger than max" in str(error.details())


def is_failed_write(error: Any) -> bool:
    return bool(error.details() == _FAILED_WRITE)


def is_local_cancellation(error: Any) -> bool:
    return error.details() in _LOCAL_CANCELLATIONS and error.code().name == "CANCELLED"


def is_closed_channel(error: BaseException) -> bool:
    return isinstance(error, ValueError | aio.UsageError) and str(error).startswith(_CLOSED_CHANNEL)


def is_plain_channel(channel: object) -> bool:
    return type(channel).__module__ == "grpc._channel"


def beneath_interceptors(channel: Any) -> Any:
    """The plain sync channel that instrumentation has wrapped, or else the channel itself."""
    inner = channel
    while inner is not None and not is_plain_channel(inner):
        inner = getattr(inner, "_channel", None)
    return channel if inner is None else inner


def without_interceptors(multicallable: Any) -> Any:
    """Takes an aio one that nothing else uses."""
    if type(multicallable) is _AIO_UNARY:
        multicallable._interceptors = []
    return multicallable


def _core_channel(channel: Any) -> Any:
    while not hasattr(channel, "check_connectivity_state"):  # instrumentation may have wrapped it
        if (channel := getattr(channel, "_channel", None)) is None:
            lost("a sync channel's _channel", "guard.channel cannot be used")
            raise RuntimeError("guard.channel does not work with this version of grpcio")
    return channel


def connectivity_of(channel: Any) -> Callable[[], grpc.ChannelConnectivity]:
    """A function that gives a sync channel's state, and has it connect if it is idle."""
    check = _core_channel(channel).check_connectivity_state

    def state() -> grpc.ChannelConnectivity:
        try:
            return _CONNECTIVITY[check(True)]
        except ValueError:
            return grpc.ChannelConnectivity.SHUTDOWN

    return state


def connectivity_code_of(channel: Any) -> Callable[[], int] | None:
    """Like `connectivity_of`, for aio too, and with no Python call. A closed sync one raises ValueError."""
    check = getattr(getattr(channel, "_channel", None), "check_connectivity_state", None)
    return None if check is None else partial(check, True)


def await_change(channel: Any, state: grpc.ChannelConnectivity, seconds: float) -> bool:
    """Blocks until a sync channel leaves this state or is closed. False if the time is up first."""
    with contextlib.suppress(ValueError):
        watch = _core_channel(channel).watch_connectivity_state
        return bool(watch(state.value[0], time.time() + seconds).success)
    return True


def target_of(channel: Any) -> str | None:
    while channel is not None:  # instrumentation may have wrapped it
        for name in ("_target", "target"):
            if isinstance(target := getattr(channel, name, None), str | bytes):
                return target if isinstance(target, str) else target.decode(errors="replace")
        channel = getattr(channel, "__dict__", {}).get("_channel")
    return None


def loop_of(channel: aio.Channel) -> asyncio.AbstractEventLoop:
    return getattr(channel, "_loop", None) or asyncio.get_event_loop()


def sends_directly(multicallable: Any) -> bool:
    """Whether it is grpcio's own for an aio unary method, and no interceptor will read a call's metadata."""
    return type(multicallable) is _AIO_UNARY and not getattr(multicallable, "_interceptors", True)


def add_plain_done_callback(rpc: Any, callback: Callable[[], object]) -> bool:
    """False, with nothing added, unless this is grpcio's own aio unary call."""
    if is_plain := type(rpc) is _AIO_UNARY_CALL:
        getattr(rpc, "_cython_call", rpc).add_done_callback(callback)
    return is_plain


class WritesLikeGrpcio:
    """An intercepted aio call reads this flag before each write."""

    _driver: Any

    @property
    def _done_writing_flag(self) -> bool:
        return bool(getattr(self._driver.rpc, "_done_writing_flag", False))


def interceptors_of(channel: aio.Channel) -> list[object]:
    return list(getattr(channel, "_unary_unary_interceptors", ()))


def passes_for_a_bidi_call(kind: _Class) -> _Class:
    if _AIO_BIDI_CALL is not None:
        _AIO_BIDI_CALL.register(kind)
    return kind
