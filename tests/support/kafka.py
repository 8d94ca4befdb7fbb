"""A real Apache Kafka broker: one KRaft node on loopback. Maven fetches its jars on first use."""

import base64
import itertools
import shutil
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.components import ROOT, eventually, free_port, listening, program

JARS = ROOT / ".tools/kafka-4.1.2"
COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
USER, PASSWORD = "relay", "correct-horse"


def fetch():
    if not JARS.is_dir():
        maven = [program("mvn"), "-q", "-B", "-f", Path(__file__).with_name("pom.xml"), COPY]
        JARS.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=JARS.parent) as folder:  # an interrupted fetch leaves no JARS
            subprocess.run([*maven, f"-DoutputDirectory={folder}/jars"], check=True)
            if not JARS.is_dir():  # another worker may have been quicker
                Path(folder, "jars").rename(JARS)


class Kafka:
    """`address` is plain text. With `secure`, `secure_address` wants TLS (`certificate`) and SASL/PLAIN.

    `light` turns off Java's optimising compiler, which costs a test more CPU than it saves.
    """

    def __init__(self, secure=False, light=False):
        self.secure, self.light = secure, light
        self.port, self.controller_port, secure_port = free_port(), free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.secure_address = f"127.0.0.1:{secure_port}"
        self.numbers = itertools.count(1)

    def _java(self, *arguments):
        options = ["-Xmx512m", "-XX:+UseSerialGC", *(["-XX:TieredStopAtLevel=1"] if self.light else [])]
        return [program("java"), *options, "-cp", f"{JARS}/*", *arguments]

    def _configure(self):
        listeners = f"PLAINTEXT://{self.address}"
        settings = {}
        if self.secure:
            listeners += f",SASL_SSL://{self.secure_address}"
            self.certificate, key = self.folder / "certificate.pem", self.folder / "key.pem"
            request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
            files = ["-out", self.certificate, "-keyout", key]
            subprocess.run([program("openssl"), *request.split(), *files], check=True, capture_output=True)
            key.write_text(key.read_text() + self.certificate.read_text())
            settings = {
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": key,
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                    "org.apache.kafka.common.security.plain.PlainLoginModule "
                    f'required user_{USER}="{PASSWORD}";'
                ),
            }
        settings |= {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{self.controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{self.controller_port}",
            "advertised.listeners": listeners,
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "true",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 2**21,
        }
        (self.folder / "server.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def start(self):
        with open(self.folder / "log", "a") as log:
            command = self._java("kafka.Kafka", "server.properties")
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        eventually(lambda: self.process.poll() is not None or listening(self.port), 120)
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        self.admin.list_topics(timeout=60)

    def stop(self):
        """With SIGKILL."""
        self.admin = None
        self.process.kill()
        self.process.wait()

    def new_topic(self, partitions=4, name=None, **settings):
        """Settings are spelt with underscores: `max_message_bytes=2000`."""
        name = name or f"topic{next(self.numbers)}"
        config = {key.replace("_", "."): str(value) for key, value in settings.items()}
        self.admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result(60)
        eventually(lambda: self.admin.list_topics(name, timeout=60).topics[name].partitions)
        return name

    def read(self, topic):
        """Every record of a topic, each partition's in order."""
        settings = {"group.id": "reader", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer({"bootstrap.servers": self.address, "fetch.wait.max.ms": 10, **settings})
        try:
            left = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in left])
            records, end = [], time.monotonic() + 60
            while left:
                assert time.monotonic() < end, f"partitions {left} of {topic} did not end"
                for record in consumer.consume(1000, 0.02):
                    if not record.error():
                        records.append(record)
                    elif record.error().code() == KafkaError._PARTITION_EOF:
                        left.discard(record.partition())
            return records
        finally:
            consumer.close()

    def __enter__(self):
        program("java")
        fetch()
        self.folder = Path(tempfile.mkdtemp(prefix="guards-kafka-"))
        self.process = None
        try:
            self._configure()
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", "server.properties"]
            run = subprocess.run(self._java(*tool), cwd=self.folder, capture_output=True, text=True)
            assert run.returncode == 0, run.stdout + run.stderr
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)
