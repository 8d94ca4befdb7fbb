"""Sources of programs that know nothing of the guards."""

ASK = """
def ask(channel, method="/rig.Service/UU"):
    return json.loads(channel.unary_unary(method)(b""))[0]
"""
HANDLERS = """
import asyncio, os, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
import grpc

def handlers(**methods):
    unary = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    return [grpc.method_handlers_generic_handler("a.B", unary)]

def listen(server, port=0, **methods):
    server.add_generic_rpc_handlers(handlers(**methods))
    return f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
"""
TIMEOUT = '[client."*"]\ntimeout = "{}s"\n'
