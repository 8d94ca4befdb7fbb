"""A process's own server for its status."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from .. import _checks as checks
from .. import _threads
from ..status import _service, _tls
from . import _notices
from ._settings import Settings, host_and_port
from ._workers import MOST_WORKERS, Workers


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


class _Readers(Executor):
    """Unlike a ThreadPoolExecutor, it never holds up the program's exit, and takes calls during it."""

    _WORKERS = _threads.Workers("guard-status", most=1, daemon=True)

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._WORKERS.run(partial(fn, *args, **kwargs))
        return Future()  # grpcio waits on it only under `maximum_concurrent_rpcs`


class Listener:
    def __init__(self, settings: Settings) -> None:
        """Checks the settings, and opens nothing."""
        address = settings.status
        self._host, self._first_port = host_and_port("the status address", address, "127.0.0.1:9000")
        self._workers = Workers(settings.launch)
        self._announced: socket.socket | None = None
        self._credentials: grpc.ServerCredentials | None = None
        self._server: grpc.Server | None = None
        self._port: int | None = None
        certificate, key, roots = settings.status_cert, settings.status_key, settings.status_ca
        tls = "mutual TLS, which takes --status-cert, --status-key and --status-ca together"
        if certificate and key and roots:
            identity = _tls.identity("--status-", certificate, key)
            roots_pem = _tls.authorities("--status-ca", roots)
            self._credentials = grpc.ssl_server_credentials([identity], roots_pem, require_client_auth=True)
        elif certificate or key or roots:
            raise checks.PolicyError(f"the status listener's only kind of TLS is {tls}")
        elif not _is_loopback(self._host):
            raise checks.wrong("the status address", address, f"on loopback (127.0.0.1:9000), or have {tls}")

    def _get(self, requests: object, context: object) -> bytes:
        """It is declared to take a stream, so no thread waits for a reader that withholds its request."""
        report = _service.report(None)
        with contextlib.suppress(OSError):  # not on Linux
            report["workers"] = self._workers.status_ports()
        return StringValue(value=json.dumps(report)).SerializeToString()

    def _free_ports(self) -> Iterator[int]:
        """gRPC logs an error for each port that it cannot bind, so a plain socket tries first."""
        family = socket.AF_INET6 if self._host.startswith("[") else socket.AF_INET
        ports = range(self._first_port, min(self._first_port + MOST_WORKERS, 65536))
        for port in [*([self._port] if self._port else []), *(ports if self._first_port else [0])]:
            try:
                socket.create_server((self._host.strip("[]"), port), family=family).close()
            except OSError:
                continue
            yield port

    def open(self) -> None:
        """Takes the first free port. Raises OSError if there is none."""
        if self._server is not None:
            return
        readers: Any = _Readers()
        get: Any = grpc.stream_unary_rpc_method_handler(self._get)
        handler = grpc.method_handlers_generic_handler(_service.SERVICE, {"Get": get})
        server = grpc.server(readers, [handler], options=[("grpc.so_reuseport", 0)])
        # With the name, gRPC would settle for ::1 on a port whose 127.0.0.1 another worker has just taken.
        host = "127.0.0.1" if self._host == "localhost" else self._host
        for port in self._free_ports():
            with contextlib.suppress(RuntimeError):  # another worker was quicker
                if self._credentials is None:
                    port = server.add_insecure_port(f"{host}:{port}")
                else:
                    port = server.add_secure_port(f"{host}:{port}", self._credentials)
                break
        else:
            raise OSError(f"no port from {self._first_port} on can be bound at {self._host}")
        server.start()
        self._server, before, self._port = server, self._port, port
        if port != before:
            self._withdraw()
            with contextlib.suppress(OSError):
                self._announced = self._workers.announce_status(port)
            _notices.say(f"the status of process {os.getpid()} is at {host}:{port}")

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.stop(0).wait(5)

    def _withdraw(self) -> None:
        announced, self._announced = self._announced, None
        if announced is not None:
            announced.close()

    def end(self) -> None:
        self._withdraw()
        self.close()

    def after_fork(self) -> None:
        self._withdraw()
        self._port = None
