"""Runs a program of `apps/` as a process, and plays its callers and its backend with plain grpcio."""

import collections
import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc

from tests.support.components import ROOT

PATIENCE = 30  # seconds for anything that is sure to happen, however busy the machine
_APPS = Path(__file__).with_name("apps")


class Outcome(NamedTuple):
    answers: list
    stored: list  # sorted
    exit_code: int | str = 0


def answer(call):
    """The response of a call, or the name of its status."""
    return call.result().decode() if call.code() is grpc.StatusCode.OK else call.code().name


class Backend:
    """Stores each request. It refuses `bad`, and holds any that begins with `slow` until `go` is set."""

    def __init__(self, database, note):
        self._database, self._note, self.go = database, note, threading.Event()
        put = grpc.unary_unary_rpc_method_handler(self._put)
        handlers = [grpc.method_handlers_generic_handler("shop.Store", {"Put": put})]
        self._server = grpc.server(ThreadPoolExecutor(8), handlers)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _put(self, request, context):
        if request == b"bad":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a bad row")
        if request.startswith(b"slow"):
            self._note("held")
            self.go.wait(PATIENCE)
        if context.is_active():
            with contextlib.closing(_connect(self._database)) as connection:
                connection.execute("INSERT INTO rows VALUES (?)", [request.decode()])
        return request

    def stop(self):
        self.go.set()
        self._server.stop(0).wait()


def _connect(database):
    connection = sqlite3.connect(database, timeout=PATIENCE, isolation_level=None)
    connection.execute("PRAGMA synchronous = OFF")
    return connection


class Program:
    """A running program. Each line that it prints is an event, which a test can wait for."""

    def __init__(self, command, server, guards, folder, stack):
        self._stack, self._channels = stack, {}
        self._events, self._changed, self._ended = [], threading.Condition(), False
        self._arrivals = collections.Counter()
        self.backend = Backend(folder / "rows.db", self._note)
        stack.callback(self.backend.stop)
        command = [sys.executable, str(_APPS / command[0]), *command[1:]]
        if guards == "launcher":
            (folder / "policies.toml").write_text('[server."*"]\nshed = true\n')
            launch = [sys.executable, "-m", "interceptors", "run", "--policies", "policies.toml", "--"]
            command = launch + command
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        environment |= {"PYTHONPATH": str(ROOT), "BACKEND": self.backend.address}
        environment |= {"SERVER": server, "GUARDS": guards}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)
        reader = threading.Thread(target=self._read, daemon=True)
        reader.start()
        stack.callback(self._kill, reader)

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._note(line.strip())
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _note(self, event):
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()

    def wait_for(self, word, times=1):
        """Waits until that many events have begun with `word`. Returns the rest of the last of them."""

        def found():
            return [event.partition(" ")[2] for event in self._events if event.split()[0] == word]

        with self._changed:
            self._changed.wait_for(lambda: len(found()) >= times or self._ended, PATIENCE)
            assert len(found()) >= times, f"no {word!r} number {times} in {self._events}"
            return found()[times - 1]

    def channel(self, worker=1):
        if worker not in self._channels:
            channel = self._stack.enter_context(grpc.insecure_channel(self.wait_for("listening", worker)))
            self._channels[worker] = channel
            self._round_trip(worker)  # so that no short deadline is spent on connecting
        return self._channels[worker]

    def _round_trip(self, worker=1):
        """A server answers for a method that it lacks without its executor."""
        assert answer(self.send("no.Such/Method", worker=worker)) == "UNIMPLEMENTED"

    def send(self, method, request="", timeout=PATIENCE, worker=1):
        self._arrivals[method] += 1
        return self.channel(worker).unary_unary(f"/{method}").future(request.encode(), timeout=timeout)

    def call(self, *arguments, **named):
        return answer(self.send(*arguments, **named))

    def queue_up(self, method, requests):
        """Returns the calls once the first is running and the server has taken in the others."""
        calls = [self.send(method, requests[0])]
        self.wait_for("running")
        calls += [self.send(method, request) for request in requests[1:]]
        self.wait_for(f"/{method}", self._arrivals[method])
        for _ in range(3):  # an aio server takes more turns of its loop to queue a call than to refuse one
            self._round_trip()
        return calls

    def tell(self):
        """Ends the program's next `input()`."""
        print(file=self.process.stdin, flush=True)

    def exit_code(self):
        self.process.stdin.close()
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            return "it never exits"

    def _kill(self, reader):
        self.process.stdin.close()  # which ends its workers too
        self.process.kill()
        self.process.wait()
        reader.join(PATIENCE)


def run(command, callers, server, guards):
    """`callers` is given the program, and returns the answers. Then the program's stdin is closed."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(_connect(Path(name, "rows.db"))))
        database.execute("CREATE TABLE rows (row TEXT)")
        program = Program(command.split(), server, guards, Path(name), stack)
        answers = callers(program)
        exit_code = program.exit_code()
        return Outcome(answers, sorted(row for (row,) in database.execute("SELECT row FROM rows")), exit_code)
