import threading
import time

import grpc

from tests.support import rig as rigs
from tests.support.components import eventually
from tests.support.rig import WAIT

STREAMS = ("US", "SU", "SS")
IDLE = 0.1  # for a stream that must be cut
ROOMY = 0.8  # for one that must not be, on a loaded machine
BIG = b"x" * (1 << 20)


class Rig(rigs.Rig):
    """Keeps its loop until the handlers' threads end, as they would wait for ever on a stopped one."""

    def __enter__(self):
        self._older = set(threading.enumerate())
        return self

    def __exit__(self, *error):
        def ended():
            self.run(rigs._settle())
            return not any(
                each.name.startswith("own-pool") for each in {*threading.enumerate()} - self._older
            )

        for event in self._events:
            event.set()
        self.stack.close()
        if self.server_kind == "plain":
            eventually(ended)
        super().__exit__(*error)


def stalling(rig, *first):
    """A handler that gives these responses and then waits for an event, and that event."""
    release = rig.event()

    def handler(visit):
        yield from first
        release.wait(3 * WAIT)
        yield b"late"

    return handler, release


def silent_after(rig, *first):
    """Requests that stop coming, and never end."""
    never = rig.event()

    def requests():
        yield from first
        never.wait(3 * WAIT)

    return requests()


def steady(count=12, pause=ROOMY / 8):
    """Messages that take longer than ROOMY in all."""
    for _ in range(count):
        time.sleep(pause)
        yield b"."


def idle_timeouts(guard, shape):
    return guard.snapshot()["methods"][f"rig.Service/{shape}"]["idle_timeouts"]


def serve(rig, guard, register):
    """A server of the rig's kind with handlers of the test's own. Returns it and its address."""
    if rig.server_kind == "sync":
        server = grpc.server(rig.threads, interceptors=[guard.interceptor()])
        register(server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        rig.stack.callback(lambda: server.stop(0).wait(1))
        return server, f"127.0.0.1:{port}"

    async def start():
        server = grpc.aio.server(interceptors=[guard.aio_interceptor()])
        register(server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, f"127.0.0.1:{port}"

    server, target = rig.run(start())
    rig.stack.callback(lambda: rig.run(server.stop(0)))
    return server, target


def handlers(**by_shape):
    """For `serve`: the methods of rig.Service."""
    kinds = {"US": "unary_stream", "SU": "stream_unary", "SS": "stream_stream", "UU": "unary_unary"}
    made = {name: getattr(grpc, f"{kinds[name]}_rpc_method_handler")(each) for name, each in by_shape.items()}
    generic = grpc.method_handlers_generic_handler("rig.Service", made)
    return lambda server: server.add_generic_rpc_handlers([generic])
