"""Real Redis primaries with a replica, and two ways to fail over."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.components import eventually, free_port, listening, program


class Node:
    def __init__(self, stack, *settings, sentinel=False):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guards-redis-")))
        self.port = free_port()
        own = ["bind 127.0.0.1", f"port {self.port}"]
        if not sentinel:
            own += ['save ""', "repl-diskless-sync-delay 0", f"unixsocket {self.folder}/socket"]
        (self.folder / "conf").write_text("\n".join([*own, *settings, ""]))
        command = [program("redis-server"), "conf", *(["--sentinel"] if sentinel else [])]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        stack.callback(self.kill)
        eventually(lambda: listening(self.port))
        self.admin = stack.enter_context(redis.Redis("127.0.0.1", self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()


class Pair(contextlib.ExitStack):
    """`url` leads to the primary of the moment, as a cloud's DNS name does. Open connections stay put."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.primary = Node(stack)
            self.replica = Node(stack, f"replicaof 127.0.0.1 {self.primary.port}")
            self.replicate()
            self._link = self.primary.folder / "current"
            self._link.symlink_to(self.primary.folder / "socket")
            self.url = f"unix://{self._link}"
            self.enter_context(stack.pop_all())
        return self

    def replicate(self):
        """Waits until the replica has all that the primary has."""
        count = self.primary.admin.incr("replicated")
        eventually(lambda: self.replica.admin.info("replication")["master_link_status"] == "up")
        eventually(lambda: int(self.replica.admin.get("replicated") or 0) == count)

    def switch(self):
        """The old primary stays up as a replica, and answers writes with READONLY."""
        self.replica.admin.replicaof("NO", "ONE")
        self.primary.admin.replicaof("127.0.0.1", self.replica.port)
        self._link.unlink()
        self._link.symlink_to(self.replica.folder / "socket")

    def watch(self):
        """Starts a Sentinel, and returns a client that asks it for the primary."""
        settings = [f"monitor shop 127.0.0.1 {self.primary.port} 1", "down-after-milliseconds shop 1000"]
        settings.append("failover-timeout shop 3000")
        node = Node(self, *(f"sentinel {line}" for line in settings), sentinel=True)
        self.sentinel = redis.Sentinel([("127.0.0.1", node.port)], sentinel_kwargs={})
        eventually(lambda: any(r["master-link-status"] == "ok" for r in node.admin.sentinel_slaves("shop")))
        return self.sentinel.master_for("shop", socket_timeout=5, retry=Retry(NoBackoff(), 1))

    def cut_off_the_replica(self):
        self.primary.admin.execute_command("ACL SETUSER default -psync -sync")
        self.primary.admin.client_kill_filter(_type="replica")

    def crash(self):
        """Kills the primary, and waits until the Sentinel has promoted the replica."""
        self.primary.kill()
        ask = self.sentinel.sentinels[0].sentinel_masters
        eventually(lambda: ask()["shop"]["port"] == self.replica.port, 60)
