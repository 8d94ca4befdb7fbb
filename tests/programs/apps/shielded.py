"""A transfer has two steps, so it is shielded from its caller's leaving."""

import asyncio

import grpc
import service

transfers = []


async def move():
    put = service.backend(grpc.aio)
    await put(b"slow debit")
    await put(b"credit")


async def transfer(request, context):
    transfers.append(task := asyncio.create_task(move()))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        service.say("gone")
        raise
    return "moved"


async def main():
    await service.serve_aio({"shop.Bank/Transfer": transfer})
    await asyncio.gather(*transfers)


asyncio.run(main())
