"""How C tells a receiver of each payment: by a direct call, or through an outbox and Kafka."""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import sqlalchemy as sa
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition

from interceptors.outbox import Inbox, Outbox, Relay

from . import plain
from .generated import shop_pb2 as shop
from .generated import shop_pb2_grpc as rpc
from .plan import TOPIC, DemoError, Direct, Plain, Relayed
from .services import World
from .wiring import stub, sync_channel, sync_server

_BROKER_TIME = 10.0
_POLL = 0.02
_QUIET = {"logger": logging.getLogger("librdkafka"), "log_level": 2}
_CHARGES = sa.Table(
    "charges", sa.MetaData(), sa.Column("payment", sa.Integer), sa.Column("cents", sa.Integer)
)


def recorder(stack: AsyncExitStack, route: Direct | Relayed, folder: Path) -> Callable[[shop.Receipt], None]:
    """In C: a function that commits a charge and sees to its event."""
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(folder / f"{uuid.uuid4()}.db")))
    stack.callback(engine.dispose)
    _CHARGES.create(engine)

    def charge(receipt: shop.Receipt) -> sa.Insert:
        return _CHARGES.insert().values(payment=receipt.payment_id, cents=receipt.cents)

    if isinstance(route, Direct):
        channel = sync_channel(stack, Plain(attempts=route.attempts), [route.receiver], "receiver")
        audit = stub(rpc.AuditStub, channel)

        def commit_then_call(receipt: shop.Receipt) -> None:
            with engine.begin() as connection:
                connection.execute(charge(receipt))
            with suppress(grpc.RpcError):  # the money is taken, so the payment must not fail
                audit.Record(receipt)

        return commit_then_call

    outbox = Outbox()
    outbox.create_tables(engine)
    stack.enter_context(Relay(engine, route.kafka, outbox=outbox))
    stack.callback(wait_until, lambda: not outbox.status(engine).backlog)

    def commit_together(receipt: shop.Receipt) -> None:
        with engine.begin() as connection:
            connection.execute(charge(receipt))
            outbox.add(connection, TOPIC, receipt, key=route.key)

    return commit_together


def wait_until(done: Callable[[], bool]) -> None:
    """Gives up in silence: the figures then show what is missing."""
    until = time.monotonic() + _BROKER_TIME
    while not done() and time.monotonic() < until:
        time.sleep(_POLL)


class Audit(rpc.AuditServicer):
    def __init__(self, world: World) -> None:
        self._world = world

    def Record(self, request: shop.Receipt, context: grpc.ServicerContext) -> shop.Receipt:
        if self._world.down:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the receiver is down")
        self._world.note("event", request.payment_id)
        return request


def receive_calls(stack: AsyncExitStack, world: World) -> str:
    """Starts the receiver as a gRPC service, and returns its address."""
    return sync_server(stack, 4, [plain.Server()], Audit(world)).address


@contextmanager
def mock_broker() -> Iterator[str]:
    """librdkafka's mock cluster speaks Kafka's protocol on loopback for as long as its client lives."""
    owner = Producer({"test.mock.num.brokers": 1, **_QUIET})
    (broker,) = owner.list_topics(timeout=_BROKER_TIME).brokers.values()
    yield f"{broker.host}:{broker.port}"


def partitions(kafka: str) -> list[int]:
    """The topic's partitions. Asking for them makes a broker with default settings create it."""
    producer = Producer({"bootstrap.servers": kafka, **_QUIET})
    until = time.monotonic() + _BROKER_TIME
    while time.monotonic() < until:
        try:
            topic = producer.list_topics(TOPIC, timeout=_BROKER_TIME / 2).topics[TOPIC]
        except KafkaException:
            raise DemoError(f"no Kafka broker answers at {kafka}") from None
        if topic.partitions:
            return list(topic.partitions)
        time.sleep(0.2)
    raise DemoError(f"the broker at {kafka} has no topic {TOPIC}, and does not create it")


@contextmanager
def receive_records(route: Relayed, numbers: list[int], world: World) -> Iterator[None]:
    """Runs the receiver as a Kafka consumer with an inbox."""
    stopping = threading.Event()

    def consume() -> None:
        engine, inbox = sa.create_engine("sqlite://"), Inbox("audit")
        inbox.create_tables(engine)
        settings = {"group.id": "demo-chain", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        with closing(Consumer({"bootstrap.servers": route.kafka, **settings, **_QUIET})) as consumer:
            consumer.assign([TopicPartition(TOPIC, number, OFFSET_BEGINNING) for number in numbers])
            while not stopping.wait(_POLL if world.down else 0):
                record = None if world.down else consumer.poll(_POLL)
                if record is None or record.error() or record.key() != route.key.encode():
                    continue
                with engine.begin() as connection, inbox.receive(connection, record.headers()) as new:
                    if new:
                        world.note("event", shop.Receipt.FromString(record.value() or b"").payment_id)
        engine.dispose()

    thread = threading.Thread(target=consume, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
