"""Like Apache Beam's, the executor has daemon threads, so that an open stream does not hold up the exit."""

import sys
import threading
from concurrent.futures import Executor, Future

import service


class DaemonExecutor(Executor):
    def submit(self, function, /, *arguments, **named):
        future = Future()
        threading.Thread(target=lambda: future.set_result(function(*arguments, **named)), daemon=True).start()
        return future


def watch(request, context):
    service.store("opened")
    yield "first"
    threading.Event().wait()


server = service.start({"shop.Orders/Watch": watch}, DaemonExecutor())
sys.stdin.read()
