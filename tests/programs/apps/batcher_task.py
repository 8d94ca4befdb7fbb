"""A batch's first call starts the task that writes it once it is full. Each call waits for that."""

import asyncio

import grpc
import service

SIZE = 4
batch, full, flush = [], asyncio.Event(), None


async def write():
    await full.wait()
    await service.backend(grpc.aio)(" ".join(sorted(batch)).encode())


async def add(row, context):
    global flush
    flush = flush or asyncio.create_task(write())
    batch.append(row)
    if len(batch) == SIZE:
        full.set()
    try:
        await asyncio.shield(flush)
    except asyncio.CancelledError:
        service.say("gone")
        raise
    return row


asyncio.run(service.serve_aio({"shop.Orders/Add": add}))
