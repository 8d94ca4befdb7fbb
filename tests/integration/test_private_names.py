"""A private name that another library has dropped costs one ability, and is reported once."""

import ast
import subprocess
import sys

import pytest

from interceptors import ServerPolicy, Shed, _private
from interceptors._cli import status_table
from interceptors._private import grpcio
from interceptors.status._service import report
from tests.support.components import ROOT
from tests.support.rig import Code, Rig

WITHOUT = """
import concurrent.futures.thread, importlib, grpc, grpc._channel, grpc._server, sys
for path in sys.argv[1:]:
    module, _, name = path.partition(":")
    delattr(importlib.import_module(module), name)
import interceptors
"""
NAMES = [
    "grpc._server:_RPCState",
    "grpc._channel:_InactiveRpcError",
    "grpc._channel:_RPCState",
    "grpc._cython.cygrpc:_ServicerContext",
    "grpc.aio._call:UnaryUnaryCall",
    "grpc.aio._call:StreamStreamCall",
    "grpc.aio._channel:UnaryUnaryMultiCallable",
    "threading:_register_atexit",
]


def test_the_import_needs_none():
    run = subprocess.run([sys.executable, "-c", WITHOUT, *NAMES], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [run.stderr.replace(":", ".").count(f"{name.replace(':', '.')} is missing") for name in NAMES] == [
        1
    ] * len(NAMES)


@pytest.fixture
def nothing_lost():
    before = dict(_private.LOST)
    _private.LOST.clear()
    yield
    _private.LOST.clear()
    _private.LOST.update(before)


def test_calls_are_served_and_the_log_and_the_status_say_what_is_lost(nothing_lost, monkeypatch, caplog):
    monkeypatch.setattr(grpcio, "_AIO_CONTEXT", None)
    with Rig("sync", "plain") as rig:
        client = rig.client(rig.server(policies={"*": ServerPolicy(shed=Shed())}))
        assert [client.call().code for _ in range(3)] == [Code.OK] * 3
    assert caplog.text.count("RPCState is missing. Without it, a plain def handler's waiting call") == 1
    shown = status_table.render([report([]) | {"address": "127.0.0.1:9000"}])
    assert "RPCState is missing, so a plain def handler's" in shown


def test_no_other_module_imports_one():
    for path in (ROOT / "interceptors").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "_private" else ():
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                parts = [part for name in names for part in name.split(".")]
                assert not [part for part in parts if part[:1] == "_" and part[:2] != "__"], path
