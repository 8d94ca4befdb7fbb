"""Several of the rig's servers, and clients that spread their calls over them."""

from interceptors import ClientGuard
from tests.support.components import eventually
from tests.support.rig import Client


class Spread(Client):
    def __init__(self, rig, target, guard, **settings):
        self.kind, self.guard, self._rig = rig.client_kind, guard, rig

        async def open_channel():
            return guard.aio_channel(target, **settings)

        self.channel = rig.run(open_channel()) if self.kind == "aio" else guard.channel(target, **settings)
        rig.stack.callback(self.close)

    def replicas(self, field="state"):
        return {replica["address"]: replica[field] for replica in self.guard.snapshot()["replicas"]}

    def connectivity(self):
        """Has the channel connect, too."""

        async def ask():
            return self.channel.get_state(True)

        return self._rig.run(ask()) if self.kind == "aio" else self.channel._pool.state(connect=True)

    def connected(self, count):
        def enough():
            self.connectivity()
            return sum(each["state"] != "down" for each in self.guard.snapshot()["replicas"]) == count

        eventually(enough)
        return self


class Fleet:
    def __init__(self, rig):
        self.rig = rig

    def servers(self, count, *arguments, **settings):
        return [self.rig.server(*arguments, **settings) for _ in range(count)]

    def open(self, target, policies=None, *, guard=None, **settings):
        return Spread(self.rig, target, guard or ClientGuard(policies), **settings)

    def client(self, servers, policies=None, **settings):
        """Connected to all of them."""
        return self.open([server.target for server in servers], policies, **settings).connected(len(servers))
