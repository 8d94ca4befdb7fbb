"""A subclass of the pool wraps each job in a transaction, and commits unless the handler has spoilt it."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import service

local, go = threading.local(), threading.Event()


class TransactionalPool(ThreadPoolExecutor):
    def submit(self, function, /, *arguments, **named):
        def in_transaction():
            with contextlib.closing(service.connect()) as local.connection:
                local.spoilt = False
                result = function(*arguments, **named)
                if not local.spoilt:
                    local.connection.commit()
                return result

        return super().submit(in_transaction)


def add(row, context):
    service.say("running")
    go.wait()
    local.connection.execute("INSERT INTO rows VALUES (?)", [row])
    if row == "bad":
        local.spoilt = True
        raise ValueError(row)
    return row


if "shutdown" in sys.argv:
    server = service.start({"shop.Orders/Add": add}, pool := TransactionalPool(1))
    input()
    pool.shutdown(wait=False)
    go.set()
    sys.stdin.read()
else:
    go.set()
    service.serve({"shop.Orders/Add": add}, TransactionalPool(2))
