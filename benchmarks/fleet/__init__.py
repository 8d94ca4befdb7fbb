"""Replicas in processes of their own, and the clients that spread calls over them."""
