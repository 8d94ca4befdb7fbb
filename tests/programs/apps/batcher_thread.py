"""A batch's first call starts the job that writes it once it is full. Each call waits while it has time."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import service

SIZE = 4
put, writer = service.backend(), ThreadPoolExecutor(1)
batch, lock, full, flush = [], threading.Lock(), threading.Event(), None


def write():
    full.wait(service.GRACE)
    put(" ".join(sorted(batch)).encode())


def add(row, context):
    global flush
    with lock:
        flush = flush or writer.submit(contextvars.copy_context().run, write)
        batch.append(row)
        if len(batch) == SIZE:
            full.set()
    try:
        flush.result(context.time_remaining() + 0.1)
    except TimeoutError:
        service.say("gone")
    return row


service.serve({"shop.Orders/Add": add}, ThreadPoolExecutor(SIZE))
