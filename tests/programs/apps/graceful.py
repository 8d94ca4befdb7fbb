"""On SIGTERM it stops with a grace period, in which running and queued calls finish."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import service

stopping = threading.Event()


def add(row, context):
    service.say("running")
    stopping.wait()
    service.store(row)
    return row


async def add_async(row, context):
    return await asyncio.to_thread(add, row, context)


def main():
    def stop(*_):
        server.stop(service.GRACE)
        stopping.set()

    signal.signal(signal.SIGTERM, stop)
    server = service.start({"shop.Orders/Add": add}, ThreadPoolExecutor(1))
    server.wait_for_termination()


async def main_aio(handler):
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
    server = await service.start_aio({"shop.Orders/Add": handler}, ThreadPoolExecutor(1))
    await asked.wait()
    asyncio.get_running_loop().call_soon(stopping.set)
    await server.stop(service.GRACE)


if service.IS_SYNC:
    main()
else:
    asyncio.run(main_aio(add_async if os.environ["SERVER"] == "aio" else add))
service.store(f"stopped after {service.count()}")
