import subprocess

import pytest

from tests.support.components import program


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with `own.key` and `own.pem`, which both sides use and trust, and a `stranger`'s pair."""
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("own", "stranger"):
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-keyout {name}.key -out {name}.pem -subj /CN={name} -addext subjectAltName=DNS:shop.test"
        command = [program("openssl"), *f"{request} {names}".split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder
