"""Writes a call's rows through a pool that carries the context. An audit row is left for later."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import service

put, helpers, quiet = service.backend(), ThreadPoolExecutor(4), threading.Event()


def in_background(function, argument):
    return helpers.submit(contextvars.copy_context().run, function, argument)


def write(row):
    try:
        return put(row.encode()).decode()
    except grpc.RpcError as error:
        return error.code().name


def audit(rows):
    quiet.wait()
    write(f"audit {rows}")


def add(rows, context):
    in_background(audit, rows)
    writes = [in_background(write, row) for row in rows.split()]
    return " ".join(each.result() for each in writes)


service.serve({"shop.Orders/Add": add}, ThreadPoolExecutor(2))
quiet.set()
helpers.shutdown()
