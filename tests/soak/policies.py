"""Every policy, with settings drawn afresh for each live update."""

from interceptors import (
    Breaker,
    Bulkhead,
    ClientPolicy,
    Fallback,
    Hedge,
    RateLimit,
    Retry,
    ServerPolicy,
    Shed,
    Throttle,
)

SERVICE = "soak.Chain"
CALLER = "x-client-id"
DEGRADED = b"degraded"
UNARY = ("unary_unary", "plain_unary_unary")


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
        f"{SERVICE}/unary_stream": ServerPolicy(timeout=0.3),
        f"{SERVICE}/write_stream_stream": ServerPolicy(timeout=0.3),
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
            enforce=rng.random() < 0.9,
        ),
        f"{SERVICE}/unary_unary": ClientPolicy(
            fallback=Fallback(lambda request, error: DEGRADED, last_good=True, scope=_caller, max_entries=20),
            hedge=rng.choice([None, Hedge(), Hedge(max_extra=0.5, delay=0.005)]),
        ),
        f"{SERVICE}/plain_unary_unary": ClientPolicy(hedge=Hedge(max_extra=0.5, delay=0.005)),
    }


def _caller(metadata):
    return metadata.get(CALLER)
