"""Server processes that share a port, and what may stand between them and a caller.

Run as a program, this file is one such process. It answers with its pid, and drains on SIGTERM.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

from interceptors import ServerGuard
from tests.support.components import ROOT, program

_HAPROXY = """
global
    nbthread 1
    maxconn 200
defaults
    mode {mode}
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen workers
    bind fd@{listener} {protocol}
    balance roundrobin
"""


class Workers:
    def __init__(self, stack):
        self._stack = stack
        self.running = []
        self._reserved = self._reserve()
        self.port = self._reserved.getsockname()[1]
        self.target = f"127.0.0.1:{self.port}"

    def _reserve(self):
        reserved = self._stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved

    def _run(self, command, **settings):
        process = self._stack.enter_context(subprocess.Popen(command, cwd=ROOT, **settings))
        self._stack.callback(process.kill)
        return process

    def start(self, count, kind="sync", ports=None):
        """Returns once they all listen."""
        command = [sys.executable, "-m", __name__, kind]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        new = [self._run([*command, str(port)], **pipes) for port in ports or [self.port] * count]
        for process in new:
            assert process.stdout.readline()
        self.running += new
        return self

    def end(self, process, how):
        self.running.remove(process)
        process.send_signal(how)
        process.wait()

    @property
    def pids(self):
        return {process.pid for process in self.running}

    def behind_haproxy(self, count, mode, config):
        """Each has a port of its own. Returns the proxy's address."""
        ports = [self._reserve().getsockname()[1] for _ in range(count)]
        self.start(count, ports=ports)
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        protocol = "proto h2" if mode == "http" else ""
        servers = "".join(f"    server w{port} 127.0.0.1:{port} {protocol}\n" for port in ports)
        config.write_text(_HAPROXY.format(mode=mode, listener=listener.fileno(), protocol=protocol) + servers)
        self._run([program("haproxy", "/usr/sbin"), "-q", "-db", "-f", config], pass_fds=[listener.fileno()])
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Wire:
    """A TCP relay that counts its connections, and can silence them without closing them."""

    def __init__(self, stack, to):
        host, _, port = to.rpartition(":")
        self._to, self._sockets = (host, int(port)), []
        self._era = self.accepted = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        stack.callback(self._close)
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        self._era += 1

    def _close(self):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(self._to))
                self.accepted += 1
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(*pair, self._era), daemon=True).start()

    def _pump(self, source, sink, era):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if era == self._era:
                    sink.sendall(data)
            if era == self._era:
                sink.shutdown(socket.SHUT_WR)


def main(kind, port):
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import grpc

    answer, guard = b"%d" % os.getpid(), ServerGuard()
    methods = {"UU": grpc.unary_unary_rpc_method_handler(lambda request, context: answer)}
    handlers = [grpc.method_handlers_generic_handler("rig.Service", methods)]
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()  # with the test

    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (terminated := asyncio.Event()).set)
        if kind == "aio":
            server = grpc.aio.server(handlers=handlers, interceptors=[guard.aio_interceptor()])
        else:
            server = grpc.server(ThreadPoolExecutor(4), handlers, [guard.interceptor()] * (kind == "sync"))
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start() if kind == "aio" else server.start()
        print("listening", flush=True)
        await terminated.wait()
        await guard.aio_drain(server, 0.5) if kind == "aio" else guard.drain(server, 0.5)

    asyncio.run(serve())


if __name__ == "__main__":
    main(*sys.argv[1:])
