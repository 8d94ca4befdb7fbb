"""What the programs share: a server, a backend and a table. The environment chooses the server and guards."""

import asyncio
import contextlib
import inspect
import os
import sqlite3
import sys

import grpc

IS_SYNC = os.environ["SERVER"] == "sync"
GRACE = 30
server_guard = client_guard = None

if os.environ["GUARDS"] not in ("none", "launcher"):
    from interceptors import Bulkhead, ClientGuard, ServerGuard, ServerPolicy, Shed

    policies = {
        "bare": None,
        "shed": {"*": ServerPolicy(shed=Shed())},
        "bulkhead": {"*": ServerPolicy(bulkhead=Bulkhead(1))},
    }
    server_guard, client_guard = ServerGuard(policies[os.environ["GUARDS"]]), ClientGuard()


def say(event):
    os.write(1, f"{event}\n".encode())


def connect():
    connection = sqlite3.connect("rows.db", timeout=GRACE)
    connection.execute("PRAGMA synchronous = OFF")
    return connection


def store(row):
    with contextlib.closing(connect()) as connection, connection:
        connection.execute("INSERT INTO rows VALUES (?)", [row])


def count():
    with contextlib.closing(connect()) as connection:
        return connection.execute("SELECT count(*) FROM rows").fetchone()[0]


def backend(api=grpc):
    """The method that stores a row in another service. `api` is `grpc` or `grpc.aio`."""
    channel = api.insecure_channel(os.environ["BACKEND"])
    backend.channel = channel = client_guard.intercept(channel) if client_guard else channel
    return channel.unary_unary("/shop.Store/Put")


class Methods(grpc.GenericRpcHandler):
    def __init__(self, functions):
        self._functions = functions

    def service(self, details):
        say(details.method)
        if (function := self._functions.get(details.method[1:])) is None:
            return None
        encode = str.encode if IS_SYNC else None  # an aio server encodes text itself
        if inspect.isgeneratorfunction(function):
            return grpc.unary_stream_rpc_method_handler(function, bytes.decode, encode)
        return grpc.unary_unary_rpc_method_handler(function, bytes.decode, encode)


def start(functions, pool):
    server = grpc.server(pool, [Methods(functions)], [server_guard.interceptor()] if server_guard else [])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    say(f"listening 127.0.0.1:{port}")
    return server


async def start_aio(functions, pool=None):
    interceptors = [server_guard.aio_interceptor()] if server_guard else []
    server = grpc.aio.server(pool, [Methods(functions)], interceptors)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    say(f"listening 127.0.0.1:{port}")
    return server


async def serve_aio(functions, pool=None):
    """Serves until stdin is closed."""
    server = await start_aio(functions, pool)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(GRACE)


def serve(functions, pool):
    """Serves plain functions, on either kind of server, until stdin is closed."""
    with pool:
        if IS_SYNC:
            server = start(functions, pool)
            sys.stdin.read()
            server.stop(GRACE).wait()
        else:
            asyncio.run(serve_aio(functions, pool))
