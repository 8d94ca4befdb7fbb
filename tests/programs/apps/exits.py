"""Exits, or is interrupted, without stopping its server. Its `atexit` function needs the work done."""

import atexit
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import service

exiting = threading.Event()


def add(row, context):
    service.say("running")
    exiting.wait()
    time.sleep(0.1)  # work that goes on into the exit
    service.store(row)
    return row


@atexit.register
def close():
    service.store(f"exit after {service.count()}")
    sys.stdin.read()  # until the answers have reached the callers


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
server = service.start({"shop.Orders/Add": add}, ThreadPoolExecutor(1))
try:
    while not select.select([sys.stdin], [], [], 0.1)[0]:  # it wakes, as another thread may get the signal
        pass
    sys.exit(3)
finally:
    exiting.set()
