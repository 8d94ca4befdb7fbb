"""A server that writes down each call that it runs, and stops on SIGTERM in the way that it is told."""

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from interceptors import ServerGuard

WORK = 0.02
GRACE = 20


def set_up(server, servicer, handler, address):
    methods = {"UU": grpc.unary_unary_rpc_method_handler(handler)}
    services = [grpc.method_handlers_generic_handler(name, methods) for name in ("rig.Reads", "rig.Service")]
    server.add_generic_rpc_handlers(services)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    server.add_insecure_port(address)


def serve(address, ledger, notice):
    def handler(request, context):
        os.write(ledger, request + b"\n")
        time.sleep(WORK)
        return b"%d" % os.getpid()

    def stop(*_):
        server.stop(GRACE) if notice is None else guard.drain(server, notice, GRACE, servicer)

    guard, servicer = ServerGuard(), health.HealthServicer()
    server = grpc.server(ThreadPoolExecutor(32), interceptors=[guard.interceptor()])
    set_up(server, servicer, handler, address)
    signal.signal(signal.SIGTERM, stop)
    server.start()
    server.wait_for_termination()


async def serve_aio(address, ledger, notice):
    async def handler(request, context):
        os.write(ledger, request + b"\n")
        await asyncio.sleep(WORK)
        return b"%d" % os.getpid()

    guard, servicer, terminated = ServerGuard(), health.aio.HealthServicer(), asyncio.Event()
    server = grpc.aio.server(interceptors=[guard.aio_interceptor()])
    set_up(server, servicer, handler, address)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await server.start()
    await terminated.wait()
    await (server.stop(GRACE) if notice is None else guard.aio_drain(server, notice, GRACE, servicer))


if __name__ == "__main__":
    kind, address, path, notice = sys.argv[1:]
    settings = address, os.open(path, os.O_WRONLY | os.O_APPEND), None if notice == "None" else float(notice)
    serve(*settings) if kind == "sync" else asyncio.run(serve_aio(*settings))
