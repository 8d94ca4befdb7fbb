"""Serves the guards' metrics to Prometheus, for all the processes of a launch at one address.

Each process records in an SDK of its own, and takes the lowest free number, which is its `worker` label. One
process also holds the port, and asks the others at each scrape. When it ends, the next to poll takes over.

A number's totals never fall. Its holder saves them in the ledger before each answer, at its exit, and now
and then in case it is killed. A replacement adds to them, and a scrape reads them there while none answers.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from .. import _checks as checks
from .._log import sparingly
from .._private import prometheus
from . import _notices, _readings, _workers
from ._acceptor import Acceptor
from ._ledger import Ledger
from ._readings import Readings
from ._settings import Settings, host_and_port

_PATIENCE = 4.0  # seconds for all the workers to answer; Prometheus waits ten by default
_MOST_BYTES = 64 << 20  # of one worker's answer
_SAVE_EVERY, _SAVING_SHARE = 1.0, 0.005  # seconds at least, and the most of a core that saving may take
_NEEDED = ("opentelemetry.sdk.metrics", "opentelemetry.exporter.prometheus")


def check(address: object) -> tuple[str, int]:
    found = host_and_port("the metrics address", address, "127.0.0.1:9464")
    if not _workers.SUPPORTED:
        raise checks.PolicyError("--metrics works on Linux only")
    with contextlib.suppress(ImportError):
        if all(map(importlib.util.find_spec, _NEEDED)):
            return found
    raise checks.PolicyError(
        "--metrics needs the metrics extra: pip install opentelemetry-exporter-prometheus"
    )


class Endpoint:
    def __init__(self, settings: Settings, no_fork: Callable[[], AbstractContextManager[Any]]) -> None:
        """Opens nothing. A fork waits for the end of a `no_fork` block."""
        self._host, self._port = check(settings.metrics)
        self._workers = _workers.Workers(settings.launch)
        self._no_fork = no_fork
        self._ledger = Ledger(settings.ledger)
        self._number: tuple[int, socket.socket] | None = None  # and its name
        self._own: Acceptor | None = None
        self._scrapes: Acceptor | None = None
        self._turn: socket.socket | None = None  # the name of the process that holds the port
        self._start_counting()

    def _start_counting(self) -> None:
        from opentelemetry.sdk import metrics, resources
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        self._earlier: Readings = {}  # what the number's earlier holders counted
        self._save_at = 0.0
        self._reader = InMemoryMetricReader()
        self.provider = metrics.MeterProvider(
            [self._reader], resources.Resource.get_empty(), metrics.AlwaysOffExemplarFilter(), False
        )
        prometheus.enable(self.provider)

    def after_fork(self) -> None:
        """The parent's counts and sockets stay the parent's."""
        for each in (self._number[1] if self._number else None, self._scrapes, self._turn):
            if each is not None:
                each.close()
        self._number = self._own = self._scrapes = self._turn = None
        self._start_counting()

    def open(self) -> None:
        """Takes a number, and the port if no other worker has it. Raises OSError if it cannot."""
        if self._own is None:
            self._own = Acceptor(self._take_number()[1], self._answer)
        if self._turn is None:
            with contextlib.suppress(OSError):
                self._turn = self._workers.claim("metrics/port")
        if self._turn is not None and self._scrapes is None:
            family = socket.AF_INET6 if self._host.startswith("[") else socket.AF_INET
            listening = socket.create_server((self._host.strip("[]"), self._port), family=family)
            self._scrapes = Acceptor(listening, self._serve)
            address = f"http://{self._host}:{listening.getsockname()[1]}/metrics"
            _notices.say(f"process {os.getpid()} serves the metrics of all workers at {address}")

    def _take_number(self) -> tuple[int, socket.socket]:
        for number in range(_workers.MOST_WORKERS) if self._number is None else ():
            with contextlib.suppress(OSError):
                self._number = number, self._workers.claim(f"metrics/{number}")
                self._earlier = self._saved([number]).get(number, {})
                break
        if self._number is None:
            raise OSError(f"the launch has {_workers.MOST_WORKERS} workers already")
        return self._number

    def _saved(self, numbers: list[int]) -> dict[int, Readings]:
        with contextlib.suppress(OSError):
            return {number: json.loads(record) for number, record in self._ledger.read(numbers).items()}
        return {}

    def save(self) -> Readings:
        """Returns the number's totals, and this process's gauges. Raises OSError if no number is free."""
        with self._no_fork():
            number, began = self._take_number()[0], time.thread_time()
            readings = _readings.added(self._earlier, _readings.of(self._reader.get_metrics_data()))
            try:
                if not self._ledger.write(number, json.dumps(_readings.totals(readings)).encode()):
                    self._earlier = {}  # so that generations of workers cannot pile up series without end
            except OSError as error:
                _notices.once(f"the metrics' totals will NOT outlive the process: {error}")
            pause = max(_SAVE_EVERY, (time.thread_time() - began) / _SAVING_SHARE)
            self._save_at = time.monotonic() + pause
            return readings

    def save_if_due(self) -> None:
        if self._number is not None and time.monotonic() >= self._save_at:
            self.save()

    def _answer(self, connection: socket.socket) -> None:
        connection.sendall(json.dumps(self.save()).encode())

    def _serve(self, connection: socket.socket) -> None:
        with self._no_fork():
            from prometheus_client import MetricsHandler

        def log_message(*_: object) -> None:
            """It would write a line to the program's stderr for each scrape."""

        members = {"registry": self, "log_message": log_message}
        type("Handler", (MetricsHandler,), members)(connection, ("", 0), None)

    def restricted_registry(self, names: object) -> Endpoint:
        """A scrape that asks for some names gets them all."""
        return self

    def collect(self) -> Iterator[Any]:
        """As a registry of prometheus_client does."""
        answers = dict(self._ask_all())
        silent = [number for number in range(_workers.MOST_WORKERS) if number not in answers]
        return _readings.families(answers | self._saved(silent))

    def _ask_all(self) -> Iterator[tuple[int, Readings]]:
        """A connection is the question, so the workers all prepare their answers at once."""
        until = time.monotonic() + _PATIENCE
        with contextlib.ExitStack() as stack:
            asked = {}
            for name in self._workers.names("metrics/[0-9]{1,3}"):
                connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                if connection.connect_ex(self._workers.address(name)) == 0:
                    asked[int(name.rpartition("/")[2])] = connection
            for worker, connection in asked.items():
                try:
                    yield worker, json.loads(_read(connection, until))
                except (OSError, ValueError) as error:
                    message = "A scrape has only the saved totals of worker %s, which did not answer: %r"
                    sparingly(("scrape", worker), logging.WARNING, message, worker, error)


def _read(connection: socket.socket, until: float) -> bytearray:
    """What has arrived is still read once the time is up, so one frozen worker does not cost the others."""
    data = bytearray()
    while len(data) < _MOST_BYTES:
        connection.settimeout(max(until - time.monotonic(), 0.1))
        if not (part := connection.recv(1 << 20)):
            break
        data += part
    return data
