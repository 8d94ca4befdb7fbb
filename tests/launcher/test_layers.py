"""Several policy files under the launcher."""

import pytest

from interceptors.launcher._registry import Registry
from tests.launcher.apps import ASK, HANDLERS, TIMEOUT
from tests.launcher.conftest import prepare


def test_later_files_win_and_a_key_can_name_targets(launch, backend, tmp_path):
    (tmp_path / "service.toml").write_text(
        '[client."*@localhost"]\ntimeout = 200\n[client."rig.Other"]\ntimeout = 300'
    )
    source = """
import grpc
plain, named = (grpc.insecure_channel(sys.argv[1].replace("127.0.0.1", host)) for host in sys.argv[2:])
say([ask(plain), ask(named), ask(plain, "/rig.Other/UU")])
"""
    base = TIMEOUT.format(100) + '[client."rig.Other"]\ntimeout = 900'
    arguments = backend.target, "127.0.0.1", "localhost"
    assert launch(ASK + source, base, *arguments, options=["--policies", "service.toml"]).next() == [
        100,
        200,
        300,
    ]


def test_an_edit_to_either_file_applies_and_a_rejected_one_shows(tmp_path):
    def after(file, text):
        file.write_text(text)
        registry.catch_up()
        return guard._plans["/a.B/C"].timeout, guard.snapshot()["policies"]["error"]

    (base := tmp_path / "base.toml").write_text(TIMEOUT.format(100))
    (own := tmp_path / "own.toml").write_text("[client]")
    settings = prepare([base, own])[0]
    registry = Registry(settings, lambda: None)
    guard = registry.client("a:1")
    assert after(base, TIMEOUT.format(200)) == (200, None)
    timeout, error = after(base, "")
    assert timeout == 200 and "base.toml: there is no client section" in error
    new_workers = Registry(settings, lambda: None).client("a:1")
    assert (
        new_workers._plans["/a.B/C"].timeout == 100 and new_workers.snapshot()["policies"]["error"] == error
    )
    assert after(base, TIMEOUT.format(200)) == (200, None)
    assert after(own, TIMEOUT.format(300)) == (300, None)
    assert guard.snapshot()["policies"]["files"] == [str(base), str(own)]


def test_observing_covers_keys_that_name_targets(tmp_path):
    (file := tmp_path / "p.toml").write_text('[client."a.B@a"]\nenforce = true\ntimeout = 5')
    plan = Registry(prepare(file, observe=True)[0], lambda: None).client("a:1")._plans["/a.B/C"]
    assert not plan.enforce


@pytest.mark.parametrize("protos", [False, True])
def test_keys_are_called_misspelt_only_where_the_programs_protos_can_tell(launch, tmp_path, protos):
    source = """
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health, health_pb2_grpc
if sys.argv[1] == "True":
    file = descriptor_pb2.FileDescriptorProto(name="a.proto", package="a", message_type=[{"name": "M"}])
    file.service.add(name="B", method=[dict(name=name, input_type="M", output_type="M") for name in "CD"])
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
server = grpc.server(ThreadPoolExecutor(1))
health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
target = listen(server, C=lambda *_: b"")
server.start()
with grpc.insecure_channel(target) as channel:
    channel.unary_unary("/grpc.health.v1.Health/Check")(b""), channel.unary_unary("/a.B/C")(b"")
server.stop(0).wait()
"""
    program = launch(
        HANDLERS + source, '[server."a.B/D"]\ntimeout = 9\n[server."a.B/E"]\ntimeout = 9', protos
    )
    assert program.wait() == 0
    assert [line.partition("spelling: ")[2] for line in program.errors.splitlines()] == ["a.B/E"] * protos
