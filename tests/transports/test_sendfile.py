"""A server sends a file by itself only if it gets back what its `wsgi.file_wrapper` made."""

import io
from wsgiref.util import FileWrapper

import flask
import pytest
from werkzeug.test import EnvironBuilder

from interceptors import wsgi


def as_uwsgi(file, block_size=8192):
    return file


@pytest.mark.parametrize("wrapper", [FileWrapper, as_uwsgi, lambda *given: FileWrapper(*given)])
def test_a_file_reaches_the_server_as_it_does_with_no_middleware(wrapper):
    site = flask.Flask(__name__)
    site.add_url_rule("/file", "file", lambda: flask.send_file(io.BytesIO(b"rows"), "text/plain"))
    site.add_url_rule("/stream", "stream", lambda: flask.Response(iter([b"rows"])))

    def ask(app, path):
        environ, started = EnvironBuilder(path).get_environ() | {"wsgi.file_wrapper": wrapper}, []
        body = app(environ, lambda status, headers: started.append(status))
        assert environ["wsgi.file_wrapper"] is wrapper
        return type(body), list(started), b"".join(body)

    guarded = wsgi.DeadlineMiddleware(site.wsgi_app, timeout=30)
    assert ask(guarded, "/file") == ask(site, "/file")
    assert ask(guarded, "/stream") == (wsgi._Body, [], b"rows")
