"""Real servers for tests, each on a free loopback port in a temporary folder."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import grpc
import psutil
import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    """Skips the test, or fails it in CI, where everything is installed."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


def program(name, *folders):
    """The path of a program: in `folders`, in the checkout's `.tools/bin`, or on PATH."""
    path = os.pathsep.join([*map(str, folders), str(ROOT / ".tools/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or missing(name)


def free_port():
    """A port left in TIME_WAIT: a server can bind it, but for a minute no other test is given it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def eventually(condition, timeout=20):
    """Polls for what offers no event to wait on, and returns the first true value."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {timeout} s: {condition}"
        time.sleep(0.005)
    return value


def freeze(pid):
    """Sends SIGSTOP and waits for it. Until a process's main thread has taken it, the others still answer."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def wait_until_ready(channel, timeout=20):
    """Waits for a sync channel to connect. `channel_ready_future` would make it take 0.2 s to close."""
    core, end = channel._channel, time.time() + timeout
    while (state := core.check_connectivity_state(True)) != grpc.ChannelConnectivity.READY.value[0]:
        assert core.watch_connectivity_state(state, end).success, f"not connected after {timeout} s"


class Redis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--appendonly", "no"]
        self.process = subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL)
        eventually(lambda: listening(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()


class Postgres:
    def __init__(self, fsync=True):
        self.port, self.fsync = free_port(), fsync
        self.databases = 0

    def _run(self, name, *arguments):
        tool = program(name, *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
        # PostgreSQL refuses to run as root. `user=` would fork, which a process with gRPC threads must not.
        user = [program("runuser", "/usr/sbin"), "-u", "postgres", "--"] if os.geteuid() == 0 else []
        subprocess.run([*user, tool, *arguments], cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        options += f" -c fsync={self.fsync}"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def new_database(self):
        """The SQLAlchemy URL of a new, empty database."""
        self.databases += 1
        name = f"test{self.databases}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres", name)
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{name}"

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="guards-postgres-")
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
        self._run("initdb", "-D", "data", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *error):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop("immediate")
        shutil.rmtree(self.folder)
