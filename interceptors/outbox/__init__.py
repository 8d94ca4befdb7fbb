"""Events that commit with your own data and reach Kafka at least once. Needs the extra `outbox`."""

try:
    import confluent_kafka as _confluent_kafka  # noqa: F401
    import sqlalchemy as _sqlalchemy  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"the outbox needs {_error.name}: pip install confluent-kafka 'sqlalchemy[asyncio]'", name=_error.name
    ) from None

from ._inbox import Inbox
from ._outbox import Outbox
from ._record import EventTooLarge
from ._relay import Relay
from ._schema import SchemaError
from ._status import FailedEvent, OutboxStatus

__all__ = ["EventTooLarge", "FailedEvent", "Inbox", "Outbox", "OutboxStatus", "Relay", "SchemaError"]
