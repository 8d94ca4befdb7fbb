"""Ctrl-C cancels its main task, which stops the server. A running handler then undoes its work."""

import asyncio
import signal

import service

undone = asyncio.Event()


async def add(row, context):
    service.say("running")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        service.store("rolled back")
        undone.set()
        raise


async def main():
    server = await service.start_aio({"shop.Orders/Add": add})
    try:
        while True:
            await asyncio.sleep(0.1)
    finally:
        await server.stop(0)
        await undone.wait()


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
asyncio.run(main())
