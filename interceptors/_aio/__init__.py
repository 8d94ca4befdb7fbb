"""Adapters for grpc.aio."""
