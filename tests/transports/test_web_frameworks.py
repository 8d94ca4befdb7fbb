"""The WSGI middleware under real gunicorn, and the ASGI one under uvicorn, give the same answers."""

import contextlib
import subprocess
import sys
import time
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest
import requests

from interceptors import PolicyError, RateLimit, ServerPolicy, deadline
from interceptors.wsgi import DeadlineMiddleware
from tests.support.components import ROOT, eventually, free_port, listening
from tests.support.rig import WAIT, Code, Rig, failing
from tests.transports import sites
from tests.transports.web import serve_http


@contextlib.contextmanager
def gunicorn(app):
    port = free_port()
    options = ["--bind", f"127.0.0.1:{port}", "--log-level", "critical", "--no-control-socket"]
    command = [sys.executable, "-m", "gunicorn", *options, f"tests.transports.sites:{app}_site()"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=["flask", "django", "bare", "starlette", "starlette handler"])
def ask(request):
    kind = request.param
    serving = serve_http(sites.starlette_site("handler" in kind)) if "starlette" in kind else gunicorn(kind)
    with serving as url:

        def ask(path, method="GET", headers=None, **query):
            with requests.Session() as http:
                http.trust_env = False
                return http.request(method, f"{url}/{path}", query, headers=headers, timeout=3 * WAIT)

        ask.kind = kind
        yield ask


def test_the_deadline_and_the_answers(ask):
    """One test, so that each site is started once."""
    assert 50 < ask("left").json()["left"] <= 100
    for path in ("left", "streamed/left"):
        got = ask(path, headers={"grpc-timeout": "40S", "x-request-priority": "high"}).json()
        assert 0 < got["left"] <= 40 and "x-request-priority" not in got
    assert ask("left", headers={"grpc-timeout": "soon"}).json()["left"] > 50
    expired = {"x-request-deadline": str(int((time.time() - 1) * 1e6))}
    assert ask("crash", headers=expired).status_code == 504
    assert [ask(path, "POST").status_code for path in ("late", "crash")] == [504, 500]
    assert ask("streamed/late").text == "The deadline of this request has passed.\n"
    if ask.kind in ("flask", "django"):
        assert ask("missing").status_code == 404

    with Rig() as rig:
        limited = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(0.01, burst=1))}).target
        assert ask("call", target=limited).status_code == 200
        answers = {method: ask("call", method, target=limited) for method in sites.METHODS}
        statuses = {method: answer.status_code for method, answer in answers.items()}
        assert statuses == {"GET": 503, "HEAD": 503, "PUT": 503, "DELETE": 503, "POST": 500, "PATCH": 500}
        assert 50 < int(answers["GET"].headers["retry-after"]) <= 100 and "rig" not in answers["GET"].text

        for code, status in [(Code.UNAVAILABLE, 503), (Code.DEADLINE_EXCEEDED, 504), (Code.NOT_FOUND, 500)]:
            target = rig.server(failing(code)).target
            for answer in (ask("call", target=target), ask("call", target=target, wrapped=1)):
                assert answer.status_code == status and "retry-after" not in answer.headers


def call(app, environ=(), **settings):
    """With the standard library's check of the protocol on both sides of the middleware."""
    environ, started, written = {"QUERY_STRING": "", **dict(environ)}, [], []
    setup_testing_defaults(environ)

    def start_response(status, headers, exc_info=None):
        started.append(status)
        return written.append

    body = validator(DeadlineMiddleware(validator(app), **settings))(environ, start_response)
    with contextlib.closing(body):
        for chunk in body:
            assert deadline.remaining() is None
            written.append(chunk)
    assert deadline.remaining() is None
    return started, written


TEXT = [("content-type", "text/plain")]


def test_a_streamed_body_keeps_its_own_block():
    left = []

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        with deadline.after(10):
            yield b"a"
            left.append(deadline.remaining())
        yield b"b"
        left.append(deadline.remaining())

    assert call(app, timeout=100) == (["200 OK"], [b"a", b"b"])
    assert left[0] <= 10 < left[1] <= 100


def test_a_timeout_after_the_body_has_begun_is_left_to_the_server():
    def app(environ, start_response):
        start_response("200 OK", TEXT)(b"some")
        raise deadline.Exceeded

    with pytest.raises(deadline.Exceeded):
        call(app)


def test_the_settings():
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        return [repr(sorted(deadline.inject({}))).encode()]

    headers = {"HTTP_GRPC_TIMEOUT": "0m", "HTTP_X_REQUEST_PRIORITY": "low"}
    assert call(app, headers)[0] == ["504 Gateway Timeout"]
    assert call(app, headers, inherit=False) == (["200 OK"], [b"[]"])
    assert call(app, {"HTTP_X_REQUEST_PRIORITY": "low"}, trust_priority=True)[1] == [
        b"['x-request-priority']"
    ]
    assert call(app, {"HTTP_X_REQUEST_DEADLINE": "1" + "0" * 15})[0] == ["504 Gateway Timeout"]
    with pytest.raises(PolicyError, match=r"DeadlineMiddleware\.timeout must be"):
        DeadlineMiddleware(app, timeout="soon")
