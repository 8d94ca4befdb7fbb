"""One site in each web framework. `/call` lets the error of a gRPC call to the query's `target` escape."""

import json
import os

import grpc

from interceptors import ClientGuard, ClientPolicy, asgi, deadline, wsgi

GUARD = ClientGuard({"*": ClientPolicy(retry=None, breaker=None)})
METHODS = ["GET", "HEAD", "PUT", "DELETE", "POST", "PATCH"]


class SdkError(Exception):
    pass


def view(name, query):
    if name == "call":
        with GUARD.intercept(grpc.insecure_channel(query["target"])) as channel:
            try:
                channel.unary_unary("/rig.Service/UU")(b"")
            except grpc.RpcError as error:
                if "wrapped" in query:
                    raise SdkError from error
                raise
    elif name == "late":
        raise deadline.Exceeded
    elif name == "crash":
        raise RuntimeError("a fault in the view")
    return json.dumps({"left": deadline.remaining(), "pid": os.getpid(), **deadline.inject({})})


def flask_site():
    import flask

    app = flask.Flask(__name__)
    app.wsgi_app = wsgi.DeadlineMiddleware(app.wsgi_app, timeout=100)
    app.register_error_handler(Exception, wsgi.handle_error)

    @app.route("/streamed/<name>")
    def streamed(name):
        return flask.Response(view(name, {}) for _ in range(1))

    @app.route("/missing")
    def missing():
        raise flask.current_app.aborter.mapping[404] from deadline.Exceeded()

    app.add_url_rule("/<name>", "view", lambda name: view(name, flask.request.args), methods=METHODS)
    return app


def django_site():
    from django import http, urls
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application

    def missing(request):
        raise http.Http404 from deadline.Exceeded()

    class Urls:
        urlpatterns = (
            urls.path("missing", missing),
            urls.path(
                "streamed/<name>", lambda _, name: http.StreamingHttpResponse(view(name, {}) for _ in "1")
            ),
            urls.path("<name>", lambda request, name: http.HttpResponse(view(name, request.GET))),
        )

    settings.configure(ROOT_URLCONF=Urls, ALLOWED_HOSTS=["*"], MIDDLEWARE=["interceptors.wsgi.DjangoErrors"])
    return wsgi.DeadlineMiddleware(get_wsgi_application(), timeout=100)


def bare_site():
    from urllib.parse import parse_qsl

    def app(environ, start_response):
        start_response("200 OK", [("content-type", "application/json")])
        yield view(environ["PATH_INFO"].split("/")[-1], dict(parse_qsl(environ["QUERY_STRING"]))).encode()

    return wsgi.DeadlineMiddleware(app, timeout=100)


def starlette_site(outside):
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    def endpoint(request):
        return Response(view(request.path_params["name"], request.query_params))

    app = Starlette(
        routes=[Route(path, endpoint, methods=METHODS) for path in ("/{name}", "/streamed/{name}")]
    )
    if outside:
        app.add_exception_handler(Exception, asgi.handle_error)
        return asgi.DeadlineMiddleware(app, timeout=100)
    app.add_middleware(asgi.DeadlineMiddleware, timeout=100)
    return app
