"""The four servers, and the things that can be done to them."""

import asyncio
import glob
import json
import os
import signal
import sys
from pathlib import Path

from tests.support.components import ROOT, free_port

PATIENCE = 30


def libfaketime():
    patterns = ("/usr/lib/*/faketime", "/usr/lib*/faketime", "/usr/local/lib/faketime")
    return next((path for folder in patterns for path in glob.glob(f"{folder}/libfaketimeMT.so.1")), None)


class Process:
    def __init__(self, name, ports, redis_url, seed, folder):
        self.name, self._arguments = name, json.dumps([name, ports, redis_url, f"{seed} {name}"])
        self._clock = Path(folder, name)
        self._process = None
        self.step_clock(0)

    async def start(self):
        faked = {
            "LD_PRELOAD": libfaketime(),
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # with it, threads spin while they wait for the GIL
            "GRPC_VERBOSITY": "ERROR",
            "PYTHONFAULTHANDLER": "1",
        }
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.soak.node", self._arguments),
            cwd=ROOT,
            env=os.environ | faked,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=1 << 24,
        )
        await self.ask("held")

    async def ask(self, command):
        self._process.stdin.write(f"{command}\n".encode())
        async with asyncio.timeout(PATIENCE):
            if not (line := await self._process.stdout.readline()):
                raise RuntimeError(f"node {self.name} has died with status {await self._process.wait()}")
        return json.loads(line)

    def step_clock(self, offset):
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{offset:+}\n")
        draft.replace(self._clock)

    async def pause(self, seconds):
        self._process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self._process.send_signal(signal.SIGCONT)

    async def stop(self):
        """Returns the exit status of a drain."""
        self._process.stdin.close()
        try:
            return await asyncio.wait_for(self._process.wait(), PATIENCE)
        except TimeoutError:
            self._process.send_signal(signal.SIGABRT)  # prints each thread's stack
            return await self._process.wait()

    async def kill(self):
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()
            for name in ("faketime_shm", "sem.faketime_sem"):  # libfaketime had no chance to remove them
                Path(f"/dev/shm/{name}_{self._process.pid}").unlink(missing_ok=True)


def chain(redis_url, seed, folder):
    """a (aio) calls b (sync) and c (aio); b calls c. d is a second replica of c."""
    ports = {name: free_port() for name in "abcd"}
    return ports, {name: Process(name, ports, redis_url, seed, folder) for name in ports}
