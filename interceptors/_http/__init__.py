"""What the HTTP transports share: ASGI and WSGI for serving, httpx and requests for calling."""
