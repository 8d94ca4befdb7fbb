"""The Go programs that .ci/tools builds."""

import json
import queue
import subprocess
import threading

from tests.support.components import eventually, free_port, listening, program
from tests.support.rig import WAIT


class Program:
    """It prints lines of JSON, and ends when its input closes."""

    def __init__(self, stack, name, *arguments):
        command = [program(name), *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        stack.callback(self.stop)

    def _read(self):
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(json.loads(line))

    def next(self, timeout=WAIT):
        return self._lines.get(timeout=timeout)

    def stop(self):
        """Returns the lines that were not yet read."""
        self._process.stdin.close()
        self._process.wait(WAIT)
        self._reader.join(WAIT)
        return [self.next() for _ in range(self._lines.qsize())]


class GoServer(Program):
    def __init__(self, stack, *arguments):
        super().__init__(stack, "go-peer", *arguments)
        self.target = self.next()["address"]


class Collector(Program):
    def __init__(self, stack):
        ports = [free_port() for _ in range(3)]
        self.grpc, self.http, self.scrape = (f"127.0.0.1:{port}" for port in ports)
        super().__init__(
            stack, "otlp-collector", "-grpc", self.grpc, "-http", self.http, "-scrape", self.scrape
        )
        eventually(lambda: all(map(listening, ports)))
