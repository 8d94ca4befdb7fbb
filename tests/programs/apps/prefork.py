"""Imports everything and makes its guards, and then forks two workers, each with a server and a channel."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import service


def work():
    put = service.backend()
    service.serve({"shop.Orders/Add": lambda row, _: put(row.encode()).decode()}, ThreadPoolExecutor(1))


workers = []
for _ in range(2):
    if (pid := os.fork()) == 0:
        work()
        sys.exit()
    workers.append(pid)
service.store(f"exits {[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in workers]}")
