"""A client span names the server wherever the channel's target is known."""

import pytest

from interceptors import ClientGuard
from interceptors._telemetry.addresses import server_attributes
from tests.support.components import free_port
from tests.support.rig import SHAPES
from tests.telemetry.observed import AIO_TELLS_ITS_TARGET, Sdk


def server_of(attributes):
    return attributes.get("server.address"), attributes.get("server.port")


@pytest.mark.parametrize(
    ("target", "address", "port"),
    [
        ("stock.shop:50051", "stock.shop", 50051),
        ("stock", "stock", None),
        ("dns:50051", "dns", 50051),
        ("unix:50051", "unix", 50051),
        ("dns:///stock:1", "stock", 1),
        ("dns://192.0.2.1/stock:1", "stock", 1),
        ("[::1]:7", "::1", 7),
        ("ipv4:192.0.2.1:7", "192.0.2.1", 7),
        ("unix:///run/a.sock", "/run/a.sock", None),
        ("ipv4:192.0.2.1:7,192.0.2.2:7", "ipv4:192.0.2.1:7,192.0.2.2:7", None),
        ("xds:///stock", "xds:///stock", None),
    ],
)
def test_a_target_is_read_as_the_conventions_say(target, address, port):
    found = server_of(server_attributes(target))
    assert found == (address, port)


@pytest.mark.parametrize("given", ["text", "list", "function", "intercepted"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_span_has_the_servers_address(fleet, given, shape):
    sdk, (server,) = Sdk(), fleet.servers(1)
    guard = ClientGuard(**sdk.providers)
    if given == "intercepted":
        if fleet.rig.client_kind == "aio" and not AIO_TELLS_ITS_TARGET:
            pytest.skip("this grpcio's aio channel does not tell its target")
        client = fleet.rig.client(server, guard=guard)
    else:
        target = {"text": server.target, "list": [server.target], "function": lambda: [server.target]}[given]
        client = fleet.open(target, guard=guard)
    client.call(shape)
    assert server_of(sdk.span("CLIENT").attributes) == ("127.0.0.1", int(server.target.partition(":")[2]))


def test_so_has_that_of_a_call_which_reached_no_server(fleet):
    sdk, port = Sdk(), free_port()
    fleet.open(f"localhost:{port}", guard=ClientGuard(**sdk.providers)).call(timeout=0)
    assert server_of(sdk.span("CLIENT").attributes) == ("localhost", port)
