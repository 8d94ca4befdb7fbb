"""Google's generated clients define their services in code, not in the descriptor pool."""

import subprocess
import sys

import pytest

from tests.support.components import ROOT

SERVICE = "google.pubsub.v1.Publisher"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the test group has Pub/Sub from Python 3.12")
def test_keys_are_checked_against_a_proto_plus_package(tmp_path):
    keys = [SERVICE, f"{SERVICE}/GetTopic", f"{SERVICE}/GetTopik"]
    (path := tmp_path / "p.toml").write_text("".join(f'[client."{key}"]\n' for key in keys))
    command = [
        sys.executable,
        "-m",
        "interceptors",
        "check",
        path,
        "--import",
        "google.pubsub_v1",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    [warning] = [line for line in done.stderr.splitlines() if line.startswith("warning: ")]
    assert "p.toml:3: " in warning
    assert warning.endswith(f'Did you mean "{SERVICE}/GetTopic"?')
