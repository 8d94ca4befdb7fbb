"""Two services share a balance, with no lock, since their pool has one thread."""

import time
from concurrent.futures import ThreadPoolExecutor

import service

balance = 0


def add(request, context):
    global balance
    before = balance
    time.sleep(0.005)
    balance = before + 1
    return "ok"


service.serve({"shop.Till/Add": add, "shop.Web/Add": add}, ThreadPoolExecutor(1))
service.store(f"balance {balance}")
