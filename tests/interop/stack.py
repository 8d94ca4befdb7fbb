"""The rig's servers and clients, with any interceptors in any order, more services, and TLS."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.rig import Client, Server


class StackedServer(Server):
    def __init__(self, rig, interceptors, handler=lambda visit: b"ok", *, guard, pool=None, **settings):
        """`guard` may be among `interceptors`. `add(server)` adds services; `credentials` turns on TLS."""
        self.kind, self.handler, self.guard, self._rig = rig.server_kind, handler, guard, rig
        self.lock = threading.Lock()
        self.visits, self.inside, self.most_inside = [], 0, 0
        add, credentials = settings.pop("add", lambda server: None), settings.pop("credentials", None)
        pool = pool or ThreadPoolExecutor(8)
        rig.stack.callback(pool.shutdown, wait=False)

        def build(make, own):
            self.native = make(
                pool, interceptors=[own() if i is guard else i for i in interceptors], **settings
            )
            self.native.add_generic_rpc_handlers([self])
            add(self.native)
            if credentials is None:
                self.target = f"127.0.0.1:{self.native.add_insecure_port('127.0.0.1:0')}"
            else:
                self.target = f"127.0.0.1:{self.native.add_secure_port('127.0.0.1:0', credentials)}"
            return self.native.start()

        async def start():
            await build(grpc.aio.server, guard.aio_interceptor)

        if self.kind == "sync":
            build(grpc.server, guard.interceptor)
        else:
            rig.run(start(), contextvars.Context())
        rig.stack.callback(self.stop)


class StackedClient(Client):
    def __init__(self, rig, target, interceptors, *, guard, credentials=None, **settings):
        """The first interceptor is the outermost. It does not wait for a connection."""
        self.kind, self.guard, self._rig = rig.client_kind.removesuffix("_interceptors"), guard, rig

        def connect(module, **more):
            if credentials is None:
                return module.insecure_channel(target, **settings, **more)
            return module.secure_channel(target, credentials, **settings, **more)

        async def connect_aio():
            if rig.client_kind == "aio" and interceptors and interceptors[0] is guard:
                beneath = [each for part in interceptors[1:] for each in part.aio()]
                return guard.intercept(connect(grpc.aio, interceptors=beneath))
            parts = [guard.aio_interceptors() if each is guard else each.aio() for each in interceptors]
            return connect(grpc.aio, interceptors=[each for part in parts for each in part])

        if self.kind == "aio":
            self.channel = rig.run(connect_aio())
        else:
            self.channel = connect(grpc)
            for each in reversed(interceptors):
                if each is guard and self.kind == "sync":
                    self.channel = guard.intercept(self.channel)
                else:
                    own = guard.interceptor() if each is guard else each
                    self.channel = grpc.intercept_channel(self.channel, own)
        rig.stack.callback(self.close)
