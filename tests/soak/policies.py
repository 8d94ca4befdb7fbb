"""Every policy, with settings drawn afresh for each live update."""

import json

from interceptors import (
    Breaker,
    Bulkhead,
    ClientPolicy,
    Fallback,
    Hedge,
    RateLimit,
    Resume,
    Retry,
    ServerPolicy,
    Shed,
    Throttle,
)

SERVICE = "soak.Chain"
CALLER = "x-client-id"
DEGRADED = b"degraded"
UNARY = ("unary_unary", "plain_unary_unary")
STREAMING = ("unary_stream", "stream_stream", "write_unary_stream", "write_stream_stream")


def server(rng, cap, redis):
    """`redis` lists the values that a rate limit's `redis` may have."""
    bulkhead = Bulkhead(
        cap, rng.choice([0, 4, 16, 16]), rng.choice([None, 0.1]), per=rng.choice([None, CALLER])
    )
    return {
        "*": ServerPolicy(
            timeout=rng.choice([0.2, 2]),
            trust_priority=True,
            idempotent=rng.random() < 0.5,
            rate_limit=RateLimit(
                rng.choice([30, 300]), per=rng.choice([CALLER, "peer"]), redis=rng.choice(redis)
            ),
            shed=rng.choice([Shed(), Shed(max_cpu=0.95, max_memory=0.95), Shed(max_limit=3)]),
            bulkhead=bulkhead,
            idle_timeout=rng.choice([None, 0.1, 1]),
        ),
        **{
            f"{SERVICE}/{method}": ServerPolicy(
                timeout=timeout, first_message_timeout=rng.choice([None, 0.05, 0.2])
            )
            for method, timeout in zip(STREAMING, [0.3, None, None, 0.3], strict=True)
        },
    }


def client(rng):
    return {
        "*": ClientPolicy(
            timeout=1,
            retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.01, attempt_timeout=rng.choice([None, 0.2])),
            breaker=Breaker(consecutive_failures=rng.choice([3, 10]), slow_call=0.5, open_for=0.1),
            throttle=Throttle(ratio=2, window=0.5),
            rate_limit=RateLimit(rng.choice([100, 1000])),
            bulkhead=Bulkhead(rng.choice([3, 40, 40]), max_wait=rng.choice([None, 0.1])),
            idempotency_key=rng.random() < 0.5,
            idle_timeout=rng.choice([None, 0.1, 1]),
            affinity=rng.choice([None, CALLER]),
            enforce=rng.random() < 0.9,
        ),
        f"{SERVICE}/unary_unary": ClientPolicy(
            fallback=Fallback(lambda request, error: DEGRADED, last_good=True, scope=_caller, max_entries=20),
            hedge=rng.choice([None, Hedge(), Hedge(max_extra=0.5, delay=0.005)]),
        ),
        f"{SERVICE}/plain_unary_unary": ClientPolicy(hedge=Hedge(max_extra=0.5, delay=0.005)),
        **{
            f"{SERVICE}/{method}": ClientPolicy(
                first_message_timeout=rng.choice([None, 0.05, 0.2]), resume=rng.choice([None, Resume(_rest)])
            )
            for method in STREAMING
        },
    }


def _rest(request, last):
    """A calm order, or else its fault would interrupt the stream for ever."""
    order = json.loads(request)
    return None if order["calm"] else json.dumps({**order, "calm": True}).encode()


def _caller(metadata):
    return metadata.get(CALLER)
