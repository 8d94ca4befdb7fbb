"""The committed code matches protos/. Meaning is compared, not text, so any grpcio-tools will do."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tests.support.components import ROOT

PACKAGE = "demo_chain/generated"


def meaning(file):
    text = file.read_text()
    if file.name.endswith("_pb2.py"):
        serialized = re.search(r"AddSerializedFile\((b'.*')\)", text)[1]
        return FileDescriptorProto.FromString(ast.literal_eval(serialized))
    if file.suffix == ".pyi":
        return re.findall(r"class (\w+)|(\w+_FIELD_NUMBER)", text)
    return (
        re.findall(r"self\.(\w+) = channel\.(\w+)\(\s*'(.+)'", text),
        re.findall(r"'(\w+)': grpc\.(\w+)_rpc_method_handler", text),
        re.findall(r"(\w+serializer)=\w+\.(\w+)\.", text),
    )


def meanings(root):
    return {file.name: meaning(file) for file in (root / PACKAGE).glob("*_pb2*.py*")}


def generate(protos, root):
    outputs = [f"--{kind}_out={root}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PACKAGE}={protos}", *outputs]
    subprocess.run([*command, *protos.glob("*.proto")], check=True)
    return meanings(root)


def test_the_generated_code_is_fresh(tmp_path):
    assert meanings(ROOT) == generate(ROOT / "protos", tmp_path), "run `make protos`"


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("uint32 count = 1;", "uint32 count = 9;", {"shop_pb2.py"}),
        ("uint32 count = 1;", "uint32 amount = 1;", {"shop_pb2.py", "shop_pb2.pyi"}),
        ("returns (Description)", "returns (stream Description)", {"shop_pb2.py", "shop_pb2_grpc.py"}),
    ],
)
def test_a_changed_proto_is_noticed(tmp_path, old, new, stale):
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "shop.proto"
    proto.write_text(proto.read_text().replace(old, new))
    committed = meanings(ROOT)
    assert {name for name, now in generate(proto.parent, tmp_path).items() if now != committed[name]} == stale


def test_the_code_came_from_the_oldest_supported_generator():
    floors = dict(re.findall(r'"(grpcio|protobuf)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    assert f"Protobuf Python Version: {floors['protobuf']}." in (ROOT / PACKAGE / "shop_pb2.py").read_text()
    assert f"VERSION = '{floors['grpcio']}'" in (ROOT / PACKAGE / "shop_pb2_grpc.py").read_text()
