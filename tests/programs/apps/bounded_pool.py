"""A subclass of the pool keeps no queue: its `submit` waits until a thread is free."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import service


class BoundedPool(ThreadPoolExecutor):
    def __init__(self, size):
        super().__init__(size)
        self._free = threading.Semaphore(size)

    def submit(self, function, /, *arguments, **named):
        self._free.acquire()
        future = super().submit(function, *arguments, **named)
        future.add_done_callback(lambda _: self._free.release())
        return future


def add(row, context):
    time.sleep(0.01)
    service.store(row)
    return row


service.serve({"shop.Orders/Add": add}, BoundedPool(1))
