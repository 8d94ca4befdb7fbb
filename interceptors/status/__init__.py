"""A read-only gRPC service that tells what this process's guards are doing. It needs no extra."""

from ._service import add_to_server

__all__ = ["add_to_server"]
