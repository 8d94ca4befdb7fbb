"""The first call starts a task that writes for all."""

import asyncio

import grpc
import service

rows, writer = asyncio.Queue(), None


async def write():
    put = service.backend(grpc.aio)
    while (row := await rows.get()) is not None:
        await put(row.encode())


async def add(row, context):
    global writer
    writer = writer or asyncio.create_task(write())
    rows.put_nowait(row)
    return row


async def main():
    await service.serve_aio({"shop.Orders/Add": add})
    rows.put_nowait(None)
    await writer


asyncio.run(main())
