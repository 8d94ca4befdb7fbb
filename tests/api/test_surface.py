"""Everything in surface.txt is released: a line may be added or extended, but none may stop being true.

`python -m tests.api.test_surface` rewrites the file.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import interceptors
from interceptors import _wire
from tests.support.components import ROOT

SNAPSHOT = Path(__file__).with_name("surface.txt")
PROGRAMS = ("interceptors", "interceptors.outbox", "demo_chain")


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r" at 0x\w+", "", text)


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("interceptors")]
    made_here = any("__init__" in vars(base) for base in ours)
    foreign = kind.__mro__[len(ours)]
    yield name + (signature(kind.__init__) if made_here else "")
    if issubclass(kind, Exception):
        yield f"{name} is a {foreign.__name__}"
    members = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    for member in sorted(members):
        if member[0] != "_" or member in ("__call__", "__enter__", "__aenter__"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def describe_module(name):
    module = importlib.import_module(name)
    for exported in sorted(module.__all__):
        value = getattr(module, exported)
        if inspect.isclass(value):
            yield from describe_class(f"{name}.{exported}", value)
        elif not inspect.ismodule(value):
            yield f"{name}.{exported}{signature(value)}"


def describe_program(*words):
    command = [sys.executable, "-m", *words, "--help"]
    text = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    flags = sorted(set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", text, re.MULTILINE)) - {"--help"})
    yield " ".join(["python -m", *words, *flags])
    if len(words) == 1:
        commands = re.findall(r"^    ([a-z]+)  ", text, re.MULTILINE)
        for name in ["serve"] if words[0] == "demo_chain" else commands:
            yield from describe_program(*words, name)


def surface():
    public = [found.name for found in pkgutil.iter_modules(interceptors.__path__) if found.name[0] != "_"]
    for name in ["interceptors", *(f"interceptors.{name}" for name in public)]:
        yield from describe_module(name)
    for program in PROGRAMS:
        yield from describe_program(program)
    for name, value in vars(_wire).items():
        if name.isupper() and isinstance(value, str):
            yield f"wire {value}"


def test_the_public_surface_is_the_released_one():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
