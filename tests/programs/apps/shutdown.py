"""Shuts its pool down while one call runs and others are queued."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import service

go = threading.Event()


def add(row, context):
    service.say("running")
    go.wait()
    service.store(row)
    return row


def shut_down():
    input()
    pool.shutdown(wait=False, cancel_futures="cancel" in sys.argv)
    go.set()
    pool.shutdown(wait=True)
    service.store(f"shut down after {service.count()}")
    service.say("down")
    sys.stdin.read()


async def main():
    server = await service.start_aio({"shop.Orders/Add": add}, pool)
    await asyncio.to_thread(shut_down)
    await server.stop(0)


pool = ThreadPoolExecutor(1)
if service.IS_SYNC:
    server = service.start({"shop.Orders/Add": add}, pool)
    shut_down()
else:
    asyncio.run(main())
