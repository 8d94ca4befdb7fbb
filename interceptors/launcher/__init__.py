"""Guards every grpcio server and channel of a program, as `python -m interceptors run` does."""

from ._install import install

__all__ = ["install"]
