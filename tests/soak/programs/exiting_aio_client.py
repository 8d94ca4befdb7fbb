"""Leaves a closed aio channel to the last collection. Exits with 3 if grpcio then waits for its poller."""

import asyncio
import os
import threading

import grpc

from interceptors import ClientGuard


async def main():
    async with grpc.aio.insecure_channel(
        "127.0.0.1:1", interceptors=ClientGuard().aio_interceptors()
    ) as channel:
        return channel


garbage = [asyncio.run(main())]
garbage.append(garbage)
(poller,) = set(threading.enumerate()) - {threading.current_thread()}
poller.join = lambda timeout, leave=os._exit: leave(3)
del garbage
print("done")
