import dataclasses
import math
import subprocess
import sys
from datetime import timedelta

import grpc
import pytest

import interceptors as i
from tests.support.components import ROOT

NUMBERS = [
    # The class, its other arguments, the field, its default, values it takes, and values it does not.
    (i.Retry, {}, "max_attempts", 3, [1, 100], [0, 101, 2.5]),
    (i.Retry, {}, "initial_backoff", 0.05, [0, 2], [-1, 2.01]),
    (i.Retry, {"initial_backoff": 0}, "max_backoff", 2, [0], [-1]),
    (i.Retry, {}, "attempt_timeout", None, [0.001], [0]),
    (i.RetryBudget, {}, "ratio", 0.1, [0, 100], [-0.1, 101]),
    (i.RetryBudget, {}, "min_per_second", 1, [0], [-1]),
    (i.RetryBudget, {}, "burst", 10, [1], [0, 1.5]),
    (i.Breaker, {}, "failure_rate", None, [0.01, 1, None], [0, 1.5, 50]),
    (i.Breaker, {}, "window", None, [0.001], [0]),
    (i.Breaker, {}, "min_calls", None, [1], [0]),
    (i.Breaker, {}, "consecutive_failures", None, [1, None], [0]),
    (i.Breaker, {}, "slow_call", None, [0.001], [0]),
    (i.Breaker, {}, "open_for", None, [0.001], [0]),
    (i.Breaker, {}, "probes", None, [1000], [0, 1001]),
    (i.Bulkhead, {"max_concurrent": 3}, "max_concurrent", 3, [1, 1_000_000], [0, 1_000_001]),
    (i.Bulkhead, {"max_concurrent": 3}, "max_queue", 12, [0], [-1]),
    (i.Bulkhead, {"max_concurrent": 3}, "max_wait", None, [0.001], [0]),
    (i.Bulkhead, {"max_concurrent": 3, "per": "id"}, "max_share", 0.5, [0.01, 1], [0, 1.1]),
    (i.RateLimit, {"per_second": 2.5}, "per_second", 2.5, [1e-6], [0]),
    (i.RateLimit, {"per_second": 2.5}, "burst", 3, [1], [0]),
    (i.Shed, {}, "max_cpu", None, [0.01, 1], [0, 1.1, 80]),
    (i.Shed, {}, "max_memory", None, [0.01, 1], [0, 1.1]),
    (i.Shed, {}, "min_limit", 1, [1000], [0, 1_000_001]),
    (i.Shed, {"max_limit": 1000}, "min_limit", 1, [1000], [1001]),
    (i.Shed, {}, "max_limit", None, [1, 1_000_000], [0, 1_000_001]),
    (i.Fallback, {"function": max}, "max_age", 60, [0.001], [0]),
    (i.Fallback, {"function": max}, "max_entries", 1000, [1], [0]),
    (i.Fallback, {"function": max}, "max_bytes", 16_000_000, [1, 1 << 40], [0, 1 << 41]),
    (i.Fallback, {"function": max}, "reserve", 0.02, [0], [-1]),
    (i.Throttle, {}, "ratio", None, [1.1, 100], [1, 101]),
    (i.Throttle, {}, "window", 2, [0.001], [0]),
    (i.Throttle, {}, "min_calls", 10, [0], [-1]),
]


@pytest.mark.parametrize(("kind", "others", "field", "default", "good", "bad"), NUMBERS)
def test_numbers_are_checked_when_a_policy_is_made(kind, others, field, default, good, bad):
    assert getattr(kind(**others), field) == default
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(kind(**others), field, default)
    assert [getattr(kind(**{**others, field: value}), field) for value in good] == good
    for value in [*bad, "1", True, math.nan, math.inf]:
        with pytest.raises(i.PolicyError) as raised:
            kind(**{**others, field: value})
        message = str(raised.value)
        assert message.startswith(f"{kind.__name__}.{field} must be ") and message.endswith(
            f", not {value!r}"
        )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: i.Retry(codes="UNAVAILABLE"), "Retry.codes must be a list.*'UNAVAILABLE'"),
        (lambda: i.Retry(codes=["OK"]), "Retry.codes must be one of CANCELLED.*'OK'"),
        (lambda: i.Retry(budget=0.1), r"Retry.budget must be RetryBudget\(...\) or None, not 0.1"),
        (lambda: i.Breaker(codes=[14]), "Breaker.codes must be one of .*14"),
        (lambda: i.Bulkhead(1, per="peer"), "Bulkhead.per must be a metadata key.*'peer'"),
        (lambda: i.Bulkhead(1, per="client id"), "Bulkhead.per must be a metadata key.*'client id'"),
        (lambda: i.Bulkhead(1, max_share=0.5), "Bulkhead.max_share must be left out unless `per`.*0.5"),
        (lambda: i.RateLimit(1, per=""), "RateLimit.per must be \"peer\" or.*''"),
        (lambda: i.RateLimit(1, redis="redis://db:0"), "RateLimit.redis must be a URL whose port"),
        (lambda: i.RateLimit(1, redis="redis://:a/b@db"), "RateLimit.redis must be .*percent-encoded.*'db'"),
        (lambda: i.RateLimit(1, redis="http://u:secret@db"), "RateLimit.redis must be a redis://.*not 'db'"),
        (lambda: i.ClientPolicy(rate_limit=i.RateLimit(1, per="peer")), "rate_limit must be.*for servers"),
        (lambda: i.Fallback(), "Fallback.function must be a function.*not None"),
        (lambda: i.Fallback(3, last_good=True, scope=dict), "Fallback.function must be a function.*not 3"),
        (lambda: i.Fallback(last_good=True), "Fallback.scope must be a.*function.*not None"),
        (lambda: i.Fallback(max, scope=dict), "Fallback.scope must be left out"),
        (lambda: i.Fallback(max, last_good=1), "Fallback.last_good must be True or False, not 1"),
        (lambda: i.ClientPolicy(retry=3), "ClientPolicy.retry must be Retry.*not 3"),
        (lambda: i.ServerPolicy(timeout=-1), "ServerPolicy.timeout must be seconds.*not -1"),
        (lambda: i.ServerGuard({"a/b/c": i.ServerPolicy()}), "key must be.*'a/b/c'"),
        (lambda: i.ServerGuard({"*": i.ClientPolicy()}), "must be a ServerPolicy, not ClientPolicy"),
        (lambda: i.priority("urgent").__enter__(), "priority must be one of critical.*'urgent'"),
        (lambda: i.deadline.after(-1).__enter__(), "deadline.after: timeout must be seconds.*-1"),
    ],
)
def test_other_wrong_settings_name_the_field_the_value_and_what_is_allowed(make, words):
    with pytest.raises(i.PolicyError, match=words):
        make()


def test_policies_are_frozen_values():
    spelled = i.Retry(codes=[grpc.StatusCode.ABORTED], max_backoff=timedelta(seconds=1))
    assert {spelled} == {i.Retry(codes=["aborted"], max_backoff=1)}
    assert dataclasses.replace(spelled, max_attempts=9).codes == {"ABORTED"}
    assert i.Bulkhead(1, per="X-Client-Id").per == i.RateLimit(1, per="X-Client-Id").per == "x-client-id"
    assert "secret" not in repr(i.RateLimit(1, redis="redis://:secret@localhost"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        spelled.max_attempts = 9


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("interceptors/_policies/**/*.py")), ids=lambda file: file.name
)
def test_policies_import_no_io(file):
    imports = [
        line.split()[1] for line in file.read_text().splitlines() if line.startswith(("import ", "from "))
    ]
    assert not {name.split(".")[0] for name in imports} & {
        "grpc",
        "asyncio",
        "opentelemetry",
        "time",
        "random",
    }


def test_the_core_imports_no_extra():
    extras = {"confluent_kafka", "httpx", "limits", "redis", "sqlalchemy", "opentelemetry.sdk"}
    # pybreaker itself imports redis where it is installed.
    code = "import sys, pybreaker; old = {*sys.modules}; import interceptors; print(*{*sys.modules} - old)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "interceptors" in loaded.stdout.split() and not extras & set(loaded.stdout.split())
