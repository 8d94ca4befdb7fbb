"""Guards every grpcio server and channel of a program, as `grpc-guards run` does."""

from ._install import install

__all__ = ["install"]
