"""What a request passes on ends with its response, however that ends."""

import asyncio
import contextlib
import contextvars
import io
from wsgiref.util import FileWrapper

import flask
import pytest
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse

from interceptors import asgi, deadline, wsgi

START = {"type": "http.response.start", "status": 200}
ENVIRON = {"HTTP_GRPC_TIMEOUT": "100S", "HTTP_X_REQUEST_PRIORITY": "low", "wsgi.file_wrapper": FileWrapper}
ALL = {"grpc-timeout", "x-request-deadline", "x-request-priority"}


def inherited():
    return set(deadline.inject({}))


def ask_asgi(app, disconnect=False, broken=False):
    async def receive():
        return {"type": "http.disconnect"} if disconnect else await asyncio.Future()

    async def send(message):
        if broken:
            raise ConnectionResetError

    headers = [(b"grpc-timeout", b"100S"), (b"x-request-priority", b"low")]
    scope = {"type": "http", "method": "GET", "headers": headers}
    asyncio.run(asgi.DeadlineMiddleware(app)(scope, receive, send))


def ask_wsgi(app):
    return wsgi.DeadlineMiddleware(app)(ENVIRON, lambda *arguments: None)


@pytest.mark.parametrize("error", [None, deadline.Exceeded, RuntimeError, asyncio.CancelledError])
def test_an_asgi_request_ends_with_the_app_at_the_latest(error):
    seen = []

    async def app(scope, receive, send):
        seen.extend([inherited(), contextvars.copy_context()])
        if error:
            raise error

    with contextlib.suppress(RuntimeError, asyncio.CancelledError):
        ask_asgi(app)
    assert seen[0] == ALL and not seen[1].run(inherited)


@pytest.mark.parametrize("last", ["body", "pathsend", "zerocopysend"])
def test_an_asgi_request_ends_with_its_last_message(last):
    seen = []

    async def app(scope, receive, send):
        more = {"type": "http.response.body", "more_body": True}
        for message in (START, more, {"type": f"http.response.{last}"}):
            await send(message)
            seen.append(inherited())

    ask_asgi(app)
    assert seen == [ALL, ALL, set()]


@pytest.mark.parametrize("disconnect", [False, True])
def test_starlettes_background_tasks_inherit_nothing(disconnect):
    async def endless():
        yield b"some"
        await asyncio.Future()

    seen = []
    task = BackgroundTask(lambda: seen.append(inherited()))
    ask_asgi(
        StreamingResponse(endless(), background=task) if disconnect else Response(background=task), disconnect
    )
    assert seen == [set()]


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize(("content", "status"), [("", 200), ("answer", 200), (None, 204)])
def test_background_tasks_inherit_nothing_behind_starlettes_middleware(layers, content, status):
    seen = []

    async def note():
        seen.append(inherited())

    app = Response(content, status, background=BackgroundTask(note))
    for _ in range(layers):
        app = BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))
    ask_asgi(app)
    assert seen == [set()]


def test_a_disconnect_ends_only_a_response_that_has_begun():
    seen = []

    async def app(scope, receive, send):
        await receive()
        seen.append(inherited())
        await send(START)
        seen.append(inherited())

    ask_asgi(app, disconnect=True)
    assert seen == [ALL, set()]


def test_a_failed_send_ends_the_response():
    async def app(scope, receive, send):
        with pytest.raises(ConnectionResetError):
            await send(START)
        assert not inherited()

    ask_asgi(app, broken=True)


@pytest.mark.parametrize(
    "end", ["list", "file", "exhausted", "closed", "late", "crash", "exit", "body crash"]
)
def test_a_wsgi_request_ends_with_its_response(end):
    contexts = []

    def chunks():
        yield b"some"
        assert contexts[0].run(inherited) == ALL
        if end == "body crash":
            raise RuntimeError

    def app(environ, start_response):
        assert inherited() == ALL
        contexts.append(contextvars.copy_context())
        if error := {"late": deadline.Exceeded, "crash": RuntimeError, "exit": SystemExit}.get(end):
            raise error
        start_response("200 OK", [])
        return {"list": [b""], "file": FileWrapper(io.BytesIO())}.get(end, chunks())

    with contextlib.suppress(RuntimeError, SystemExit):
        body = ask_wsgi(app)
        body.close() if end == "closed" else list(body)
    assert not contexts[0].run(inherited)


def test_flasks_call_on_close_inherits_nothing():
    seen, response = [], flask.Response("answer")
    response.call_on_close(lambda: seen.append(inherited()))
    ask_wsgi(lambda environ, start: response({**environ, "REQUEST_METHOD": "GET"}, start)).close()
    assert seen == [set()]


def test_what_the_user_wrote_outlives_the_request():
    kept = {}

    def app(environ, start_response):
        kept["bind"] = deadline.bind(deadline.remaining)
        with deadline.after(500):
            kept["after"] = contextvars.copy_context()
        with deadline.extract({"grpc-timeout": "300S"}):
            kept["extract"] = contextvars.copy_context()
        return []

    with deadline.after(900):
        ask_wsgi(app)
    assert 50 < kept["bind"]() <= 100
    assert 450 < kept["after"].run(deadline.remaining) <= 500
    assert 250 < kept["extract"].run(deadline.remaining) <= 300
