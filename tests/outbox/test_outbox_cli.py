import json
import logging
import signal
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from interceptors import PolicyError
from interceptors.outbox import Relay
from interceptors.outbox._arguments import parse
from interceptors.outbox._cli import _kafka_settings, main
from interceptors.outbox._database import open_engine
from tests.outbox.tools import add, drained, first_seen, nobody, on_postgres, on_sqlite, sql
from tests.support.components import eventually
from tests.support.kafka import PASSWORD, USER

SECRET = "hunter2"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    return run


def test_status_requeue_and_discard(outbox, engine, url, run, monkeypatch):
    monkeypatch.setenv("OUTBOX_DATABASE_URL", url + "\n")
    assert run("status") == (0, "backlog       0\nage           0.0 s\ndead letters  0\n")
    ids = add(outbox, engine, "orders", b"\x1b[2J\n\xff", 1, 2, 3, 4)
    sql(engine, "UPDATE guard_outbox SET dead_at = 1, reason = 'too large' WHERE position < 4")

    _, text = run("status", "--limit", 2)
    assert f"{ids[0]}  orders" in text and "too large" in text and "and 1 more" in text and "\x1b" not in text
    status = json.loads(run("status", "--json")[1])
    assert (status["backlog"], status["dead_letters"]) == (1, 3)
    assert [failure["id"] for failure in status["oldest_dead"]] == ids[:3]

    assert run("discard") == (2, "error: discard takes either event ids or --all\n")
    assert run("requeue", ids[0].upper()) == (0, "requeued 1\n")
    assert run("discard", ids[1], ids[3]) == (1, "discarded 1\nerror: 1 of the ids named no dead letter\n")
    assert run("requeue", "--all") == (0, "requeued 1\n")
    assert outbox.status(engine).backlog == 3


@on_postgres
@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_urls_as_hosting_providers_write_them(outbox, url, run, scheme):
    assert run("status", "--database", url.replace("postgresql+psycopg", scheme))[0] == 0


@on_postgres
@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has it")
@pytest.mark.parametrize(("query", "millis"), [("", 25_000), ("?tcp_user_timeout=9000", 9000)])
def test_a_query_to_a_vanished_server_is_given_up(url, query, millis):
    engine = open_engine(url + query)
    with engine.connect() as connection:
        number = connection.connection.dbapi_connection.fileno()
        with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as own:
            assert own.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == millis
    engine.dispose()


def test_a_mistyped_sqlite_file_is_not_created(tmp_path, run):
    code, text = run("status", "--database", f"sqlite:///{tmp_path}/typo.db")
    assert code == 2 and "typo.db does not exist" in text and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("database", "message"),
    [
        ("postgresql://u:{secret}@{address}/db", "the database failed"),
        ("postgresql://u@{address}/db?password={secret}", "the database failed"),
        ("postgresql://u:a@{secret}@{address}/db", "write it as %40"),
        ("postgresql://u:{secret}/db", "must look like"),
        ("u:{secret}@{address}/db", "must look like"),
        ("host=127.0.0.1 password={secret}", "must look like"),
        ("postgresql+asyncpg://u:{secret}@{address}/db", "must name a sync driver"),
        ("postgresql+nothing://u:{secret}@{address}/db", "is not installed"),
        ("mysql://u:{secret}@{address}/db", "postgresql or sqlite"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(run, database, message):
    with nobody() as address:
        code, text = run("status", "--database", database.format(secret=SECRET, address=address))
    assert code and message in text and SECRET not in text


@on_sqlite
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-X", f"sasl.password:{SECRET}"], "each -X must look like name=value"),
        (["-X", f"sasl.password {SECRET}=="], "each -X must look like name=value"),
        (["-X", f"sasl.pasword={SECRET}"], 'No such configuration property: "sasl.pasword"'),
        (["-X", f'sasl.jaas.config=Module required password="{SECRET}";'], "JAAS"),
        (["-X", f"ssl.key.pem={SECRET}", "-X", "security.protocol=ssl"], "ssl.key.pem"),
        ([f"sasl.password={SECRET}"], "unrecognized arguments"),
        (["--password", SECRET], "unrecognized arguments: --password"),
        (["--kafka", f"u:{SECRET}@127.0.0.1"], "credentials go into sasl.username"),
        (["--kafka", "127.0.0.1:1,kafka+ssl://127.0.0.1:1"], "HOST:PORT, without kafka+ssl://"),
        (["--poll", f"sasl.password={SECRET}"], "invalid float value"),
        (["--poll", f"sasl.password = {SECRET}"], "invalid float value"),
        ([f"--={SECRET}"], "unrecognized arguments"),
        (["-X", "acks=1"], "acks cannot be '1'"),
        (["-X", "enable.idempotence=false"], "order depends on it"),
        (["-X", "topic.message.timeout.ms=5"], "the relay retries by itself"),
        (["-X", "partitioner=random"], "same partition"),
        (["--batch-size", "0"], "batch_size must be a whole number from 1 to 10,000, not 0"),
        (["--kafka-config", "absent.properties"], "cannot read absent.properties"),
    ],
)
def test_wrong_settings_are_explained_without_secrets(outbox, url, run, arguments, message):
    with nobody() as address:
        code, text = run("relay", "--database", url, "--kafka", address, *arguments)
    assert code == 2 and message in text and SECRET not in text


def test_a_url_in_place_of_the_command_is_not_repeated(run):
    code, text = run(f"postgresql://u:{SECRET}@127.0.0.1/db")
    assert code == 2 and "relay" in text and SECRET not in text


def test_a_traceback_holds_no_password():
    database = f"postgresql://u:{SECRET}/db"
    with nobody() as address, pytest.raises(PolicyError) as caught:
        Relay(database, address)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_relay_waits_for_its_database_and_logs_no_secret(caplog, capfd):
    caplog.set_level(logging.DEBUG, "interceptors")
    with nobody() as address:
        kafka = {"bootstrap.servers": address, "debug": "all", "sasl.password": SECRET}
        with Relay(f"postgresql://u:{SECRET}@{address}/db", kafka):
            eventually(lambda: "wait for the database" in caplog.text and "sasl.password" in caplog.text)
    assert SECRET not in caplog.text + "".join(capfd.readouterr())


def test_settings_from_a_windows_file_the_environment_and_flags(tmp_path, monkeypatch):
    file = tmp_path / "kafka.properties"
    file.write_bytes(
        "\ufeffbootstrap.servers = a:1\r\n\r\n # note\r\nsasl.password=é#=x \r\nb=1\r\nc=1".encode()
    )
    monkeypatch.setenv("OUTBOX_KAFKA_B", "2")
    monkeypatch.setenv("OUTBOX_KAFKA_C", "2")
    options = parse(["relay", "--database", "x", "--kafka-config", str(file), "-X", "c=3"])
    assert _kafka_settings(options) == {
        "bootstrap.servers": "a:1",
        "sasl.password": "é#=x",
        "b": "2",
        "c": "3",
    }
    file.write_text("a=b", "utf-16")
    with pytest.raises(PolicyError, match="save it as UTF-8"):
        _kafka_settings(options)


@on_sqlite
def test_sigterm_in_an_outage_hands_the_batch_back_and_exports_metrics(outbox, engine, url, commands):
    exported = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                exported.extend(metric.name for metric in resource.scope_metrics[0].metrics)
            self.send_response(200)
            self.end_headers()

    add(outbox, engine, "orders", "k", 1, 2)
    with nobody() as address, HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        relay = commands.start(
            *["relay", "--database", url, "--kafka", address, "--timeout", 600, "--otlp"],
            OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"http://127.0.0.1:{collector.server_port}/v1/metrics",
            OTEL_METRIC_EXPORT_INTERVAL="200",
        )
        eventually(lambda: sql(engine, "SELECT 1 FROM guard_outbox WHERE held_until IS NOT NULL"), 60)
        eventually(lambda: "guard.outbox.backlog" in exported, 60)
        relay.send_signal(signal.SIGTERM)
        assert relay.wait(60) == 0, relay.output()
        collector.shutdown()
    assert sql(engine, "SELECT held_until, delivered_at, failures FROM guard_outbox") == [(None, None, 0)] * 2


@pytest.mark.timeout(300)
@on_postgres
def test_tls_and_sasl_with_no_secret_on_the_command_line(outbox, engine, url, kafka, commands, tmp_path):
    topic, file = kafka.new_topic(), tmp_path / "kafka.properties"
    add(outbox, engine, topic, "k", 1, 2)
    file.write_text(
        f"bootstrap.servers={kafka.secure_address}\nsecurity.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n"
        f"sasl.username={USER}\nssl.ca.location={kafka.certificate}\n"
    )

    def start(password):
        secrets = {"OUTBOX_DATABASE_URL": url, "OUTBOX_KAFKA_SASL_PASSWORD": password}
        return commands.start("relay", "--kafka-config", file, "--timeout", 2, **secrets)

    wrong = start(SECRET)
    eventually(
        lambda: any("Authentication failed" in f.reason for f in outbox.status(engine).oldest_retrying), 60
    )
    wrong.terminate()
    assert wrong.wait(60) == 0

    right = start(PASSWORD)
    assert drained(outbox, engine).dead_letters == 0
    right.send_signal(signal.SIGINT)
    assert right.wait(60) == 0
    assert first_seen(kafka.read(topic)) == {"k": [1, 2]}
    assert SECRET not in wrong.output() and PASSWORD not in right.output()
