"""The pool's initializer sets the precision of decimals, which is a context variable of each thread."""

import decimal
from concurrent.futures import ThreadPoolExecutor

import service


def divide(request, context):
    dividend, divisor = map(decimal.Decimal, request.split())
    service.store(price := str(dividend / divisor))
    return price


pool = ThreadPoolExecutor(2, initializer=decimal.setcontext, initargs=[decimal.Context(prec=3)])
service.serve({"shop.Prices/Divide": divide}, pool)
