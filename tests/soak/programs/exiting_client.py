"""Ends with a call under way in a global, which the interpreter finalizes once no thread can start."""

import socket

import grpc

from interceptors import ClientGuard

silent = socket.create_server(("127.0.0.1", 0))
channel = ClientGuard().intercept(grpc.insecure_channel(f"127.0.0.1:{silent.getsockname()[1]}"))
stream = channel.unary_stream("/a.B/C")(b"", wait_for_ready=True)
print("done", flush=True)
