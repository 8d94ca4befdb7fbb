"""What every client contender that retries is given: three attempts, with a backoff from 50 ms."""

import grpc

ATTEMPTS, BACKOFF = 3, 0.05
RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
