"""The first call starts a thread that writes for all. It copies the context, as tracing libraries do."""

import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import service

put, rows, writer = service.backend(), queue.SimpleQueue(), None


def write():
    for row in iter(rows.get, None):
        put(row.encode())


def add(row, context):
    global writer
    if writer is None:
        writer = threading.Thread(target=contextvars.copy_context().run, args=[write])
        writer.start()
    rows.put(row)
    return row


service.serve({"shop.Orders/Add": add}, ThreadPoolExecutor(1))
rows.put(None)
writer.join()
