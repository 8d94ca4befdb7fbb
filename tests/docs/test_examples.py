"""The Python blocks of a page, joined, are one program: it runs, and strict mypy accepts it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import confluent_kafka
import pytest

from tests.support.components import ROOT

# What a page may read from the environment, and the fixture that supplies it.
SERVERS = {
    "DATABASE_URL": lambda fixture: fixture("postgres_url"),
    "REDIS_URL": lambda fixture: fixture("redis_server").url,
}


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if program(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, request):
    source = program(page)
    (tmp_path / "example.py").write_text(source)
    for name, text in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', page.read_text(), re.S | re.M):
        (tmp_path / name).write_text(text)
    servers = {name: get(request.getfixturevalue) for name, get in SERVERS.items() if name in source}
    environment = {**os.environ, **servers, "PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_examples_pass_strict_mypy(tmp_path):
    if not (Path(confluent_kafka.__file__).parent / "py.typed").exists():
        pytest.skip("the oldest supported libraries have missing or wrong types")
    files = [tmp_path / f"page_{page.stem.replace('-', '_')}.py" for page in PAGES]
    for page, file in zip(PAGES, files, strict=True):
        file.write_text(program(page))
    run = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", *files], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
