"""Writes a call's rows in a task group. One that fails cancels the others, and its code is passed on."""

import asyncio

import grpc
import service


async def main():
    put = service.backend(grpc.aio)

    async def write(row):
        return (await put(row.encode())).decode()

    async def add(rows, context):
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(write(row)) for row in rows.split()]
        except* grpc.aio.AioRpcError as errors:
            code = errors.exceptions[0].code()
        else:
            return " ".join(task.result() for task in tasks)
        await context.abort(code, "a row was refused")

    await service.serve_aio({"shop.Orders/Add": add})


asyncio.run(main())
