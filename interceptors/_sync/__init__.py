"""Adapters for grpcio's threaded API."""
