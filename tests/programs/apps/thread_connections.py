"""The pool's initializer gives each thread a connection, which the program's own health check uses too."""

import threading
from concurrent.futures import ThreadPoolExecutor

import service

local = threading.local()


def open_connection(connect):
    local.connection = connect()


def add(row, context):
    with local.connection:
        local.connection.execute("INSERT INTO rows VALUES (?)", [row])
    return row


def check(request, context):
    return f"{local.connection.execute('SELECT count(*) FROM rows').fetchone()[0]} rows"


pool = ThreadPoolExecutor(2, initializer=open_connection, initargs=[service.connect])
service.serve({"shop.Orders/Add": add, "grpc.health.v1.Health/Check": check}, pool)
