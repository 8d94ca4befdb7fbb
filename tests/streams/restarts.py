"""Restarts three server processes in turn, by SIGTERM, while three kinds of caller send reads and writes.

`python -m tests.streams.restarts` prints the table of a rolling restart in docs/benchmarks.md.
"""

import asyncio
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import grpc

from interceptors import ClientGuard
from tests.support.components import ROOT, eventually, free_port
from tests.support.rig import WAIT, Rig

GUARDED, HEALTH_CHECKED, UNAWARE = "guard.channel", "round robin with health checking", "round robin alone"
METHODS = ("/rig.Reads/UU", "/rig.Service/UU")  # only the first is safe to retry
MOST_SECONDS = 100
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),  # so that a restart is soon over
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),  # so that the callers share no connection
    ("grpc.enable_http_proxy", 0),
]


class Caller:
    def __init__(self, rig, name, addresses):
        self.name, self._rig = name, rig
        self.sent, self.outcomes, self.answered_by = 0, [], set()
        self._pending = set()
        self._channel = rig.run(self._open(addresses))
        self._methods = itertools.cycle([self._channel.unary_unary(method) for method in METHODS])

    async def _open(self, addresses):
        sync = self._rig.client_kind == "sync"
        if self.name == GUARDED:
            return (ClientGuard().channel if sync else ClientGuard().aio_channel)(addresses, options=_OPTIONS)
        config = {"loadBalancingConfig": [{"round_robin": {}}]}
        if self.name == HEALTH_CHECKED:
            config["healthCheckConfig"] = {"serviceName": ""}
        options = [*_OPTIONS, ("grpc.service_config", json.dumps(config))]
        return (grpc if sync else grpc.aio).insecure_channel(f"ipv4:{','.join(addresses)}", options)

    def send(self):
        self.sent += 1
        method, request = next(self._methods), f"{self.name}/{self.sent}".encode()
        if self._rig.client_kind == "sync":
            future = method.future(request, timeout=WAIT)
        else:
            future = asyncio.run_coroutine_threadsafe(_call(method, request), self._rig.loop)
        self._pending.add(future)
        future.add_done_callback(self._ended)

    def _ended(self, future):
        self._pending.discard(future)
        if (error := future.exception()) is None:
            self.answered_by.add(int(future.result()))
        self.outcomes.append("OK" if error is None else error.code().name)

    def close(self):
        eventually(lambda: len(self.outcomes) == self.sent)
        self._channel.close() if self._rig.client_kind == "sync" else self._rig.run(self._channel.close())


async def _call(method, request):
    return await method(request, timeout=WAIT)


def roll(kind, notice, rate, names=(GUARDED, HEALTH_CHECKED, UNAWARE), rounds=1):
    """With no `notice`, servers call `server.stop`. Returns each caller's statuses, and each call's runs."""
    with tempfile.TemporaryDirectory() as folder, Rig(kind, kind) as rig:
        (ledger := Path(folder, "ledger")).touch()
        addresses, over = [f"127.0.0.1:{free_port()}" for _ in range(3)], rig.event()

        def start(address):
            command = [sys.executable, "-m", "tests.streams.replica", kind, address, ledger, str(notice)]
            process = rig.stack.enter_context(subprocess.Popen(command, cwd=ROOT))
            rig.stack.callback(process.kill)
            return process

        def send():
            began = time.monotonic()
            for number in range(MOST_SECONDS * rate):
                if over.wait(began + number / rate - time.monotonic()):
                    return
                for caller in callers:
                    caller.send()

        def serves_all(process):
            return all(process.pid in caller.answered_by for caller in callers)

        processes = [start(address) for address in addresses]
        for address in addresses:
            rig.client(address, guard=None, kind="sync", options=_OPTIONS).close()
        callers = [Caller(rig, name, addresses) for name in names]
        (load := threading.Thread(target=send)).start()
        eventually(lambda: all(map(serves_all, processes)))
        for number in [0, 1, 2] * rounds:
            processes[number].terminate()
            assert processes[number].wait(WAIT / 2) == 0
            processes[number] = new = start(addresses[number])
            eventually(lambda new=new: serves_all(new))
        over.set()
        load.join()
        for caller in callers:
            caller.close()
        runs = Counter(ledger.read_text().splitlines())
    return {caller.name: Counter(caller.outcomes) for caller in callers}, runs


if __name__ == "__main__":
    for kind, notice in itertools.product(("sync", "aio"), (None, 0.5)):
        statuses, runs = roll(kind, notice, rate=300, rounds=3)
        for name, counts in statuses.items():
            twice = sum(times > 1 for call, times in runs.items() if call.startswith(f"{name}/"))
            total, failed = counts.total(), dict(counts - Counter(OK=counts["OK"]))
            way = "server.stop" if notice is None else "drain"
            print(f"{kind}, {way}, {name}: of {total} calls, {twice} ran twice; failed: {failed}", flush=True)
