"""A Kafka producer with the settings that the relay's promises rest on."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from .._checks import PolicyError
from .._log import LOGGER, harmless, sparingly
from ._secrets import Secrets
from ._sql import not_a

_DEFAULTS = {
    "client.id": "grpc-guards-outbox",
    "allow.auto.create.topics": False,  # a misspelt topic waits, and is not made with the broker's defaults
    "message.max.bytes": 100_000_000,  # the broker judges the size
    "topic.metadata.propagation.max.ms": 1000,  # a missing topic holds up a batch this long
    "topic.metadata.refresh.interval.ms": 10_000,  # and is found this soon after it is made
    "reconnect.backoff.max.ms": 2000,
}
# With no timeout, the producer never drops one record and goes on to the next.
_FIXED = {"enable.idempotence": True, "acks": "all", "message.timeout.ms": 0}
_SCHEMES = ("plaintext", "ssl", "sasl_plaintext", "sasl_ssl")
_ACKS = "an event counts as delivered only once every in-sync replica has it"
_RETRIES = "the relay retries by itself (see its timeout)"
_REPORTS = "the relay needs every delivery report"
# For each setting: the values that do no harm, and why the others do.
_GUARDED = {
    "enable.idempotence": (("true", "1"), "order depends on it"),
    "enable.gapless.guarantee": ((), "the relay sets it as order requires"),
    "acks": (("all", "-1"), _ACKS),
    "request.required.acks": (("all", "-1"), _ACKS),
    "message.timeout.ms": (("0",), _RETRIES),
    "delivery.timeout.ms": (("0",), _RETRIES),
    "retries": ((), _RETRIES),
    "message.send.max.retries": ((), _RETRIES),
    "transactional.id": ((), "the relay uses no Kafka transactions"),
    "delivery.report.only.error": (("false", "0"), _REPORTS),
    "on_delivery": ((), _REPORTS),
    "default.topic.config": ((), "give its settings at the top level"),
    "partitioner": (
        ("consistent", "consistent_random", "murmur2", "murmur2_random", "fnv1a", "fnv1a_random"),
        "a key must always go to the same partition",
    ),
}


class Producers:
    """Checks the user's settings once, and makes producers from them."""

    def __init__(self, kafka: str | Mapping[str, Any], secrets: Secrets) -> None:
        if not isinstance(kafka, str | Mapping):
            raise not_a("kafka", kafka, "HOST:PORT or a mapping of confluent-kafka settings")
        settings: dict[str, Any] = {"bootstrap.servers": kafka} if isinstance(kafka, str) else dict(kafka)
        secrets.learn(settings)
        servers = settings.get("bootstrap.servers") or settings.get("metadata.broker.list") or ""
        if not isinstance(servers, str) or not servers.strip() or "@" in servers:
            raise PolicyError(
                "kafka must give bootstrap.servers as HOST:PORT[,HOST:PORT...]; "
                "credentials go into sasl.username and sasl.password"
            )
        for scheme in re.findall(r"([^\s,]*)://", servers):
            if scheme.lower() not in _SCHEMES:  # librdkafka would only log it, and run with no broker
                raise PolicyError(f"kafka must give bootstrap.servers as HOST:PORT, without {scheme}://")
        for name, value in settings.items():
            if not re.fullmatch(r"[\w.-]+", name):
                raise PolicyError("a Kafka setting's name must be letters, digits, '.', '_' and '-'")
            allowed, why = _GUARDED.get(name.removeprefix("topic."), (None, ""))
            if allowed is not None and str(value).lower() not in allowed:
                raise PolicyError(f"the Kafka setting {name} cannot be {value!r}: {why}")
        for name in settings.keys() & {"error_cb", "stats_cb", "throttle_cb"}:
            settings[name] = _listener(settings[name])
        self._secrets = secrets
        self._on_error = settings.get("error_cb")
        log = _Log(settings.get("logger"), secrets)
        self._settings = {**_DEFAULTS, **settings, **_FIXED, "logger": log, "error_cb": self._error}
        self.last_error = ""

    def make(self, extra: Mapping[str, object]) -> Producer:
        try:
            return Producer({**self._settings, **extra})
        except (KafkaException, TypeError, ValueError) as error:
            text = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            problem = self._secrets.hide(text)
        raise PolicyError(f"the Kafka settings are wrong: {problem}")  # out here, it has no __context__

    def _error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self.last_error:  # that one names no cause
            self.last_error = self._secrets.hide(error.str())
        if self._on_error:
            self._on_error(error)


def _listener(callback: Callable[[Any], object]) -> Callable[[Any], object]:
    @harmless
    def kafka_callback(news: object) -> None:
        callback(news)

    return kafka_callback


class _Log:
    """Takes librdkafka's log lines, which would otherwise go to stderr as they are."""

    def __init__(self, logger: logging.Logger | None, secrets: Secrets) -> None:
        self._logger = logger
        self._secrets = secrets

    def log(self, level: int, form: str, *values: object) -> None:
        line = self._secrets.hide(form % values)
        if "enable.gapless.guarantee is experimental" in line:  # our choice, and nothing a user can act on
            level = logging.DEBUG
        if self._logger or level <= logging.DEBUG:
            (self._logger or LOGGER).log(level, "%s", line)
        else:
            sparingly(("librdkafka", values[:1]), min(level, logging.WARNING), "Kafka: %s", line)
