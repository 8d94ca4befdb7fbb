"""Says what the launcher could not do. It writes to stderr, since a program's logging may hide a warning."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._settings import BOOT, VARIABLE
from ._wrapping import replace

_MOST_NOTICES = 100
_SCRIPT_READ = 16_384  # bytes
_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")
_ISOLATING = re.compile(r"-[bBdiOPqRsuvx]*([IES])")
_SETS_PATH = re.compile(r"""^(?:[^#\n]*[\s;'"])?PYTHONPATH=(?![^\s]*\$\{?PYTHONPATH)""", re.MULTILINE)
_said: set[tuple[int, str]] = set()


def say(text: str) -> None:
    with contextlib.suppress(Exception):  # a daemon may have closed it
        sys.stderr.write(f"grpc-guards: {text}\n")
        sys.stderr.flush()


def once(text: str) -> None:
    if (key := (os.getpid(), text)) not in _said and len(_said) < _MOST_NOTICES:
        _said.add(key)
        say(f"in process {os.getpid()}, {text}")


def report_earlier(kinds: Sequence[type]) -> None:
    """For the servers and channels that a program made before the launcher was installed."""
    for kind in {type(each) for each in gc.get_objects()}:
        if any(each in kind.__mro__ for each in kinds):
            name = f"{kind.__module__}.{kind.__qualname__}"
            once(f"a {name} is NOT guarded by the launcher: it was made before launcher.install()")


def why_skipped(command: Sequence[str]) -> str | None:
    """What in a command, or in the script that it names, keeps Python from loading the launcher."""
    script = _script(command[0])
    first_line = script.partition("\n")[0].removeprefix("#!")
    for words in (first_line.split(), command, *_shell_commands(command)):
        if flag := next(_isolating_flags(words), None):
            return f"Python's -{flag} skips the launcher"
    is_shell = re.search(r"\b(ba|da|a|z)?sh\b", first_line)
    if _SETS_PATH.search(" ".join(command)) or (is_shell and _SETS_PATH.search(script)):
        return "it replaces PYTHONPATH, which loads the launcher. Keep that, as in PYTHONPATH=$PYTHONPATH:src"
    if os.path.basename(command[0]) == "env" and {"-i", "-", "--ignore-environment"} & set(command[1:2]):
        return "it clears the environment, which loads the launcher"
    return None


def _script(program: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path := shutil.which(program) or program):
            with open(path, "rb") as file:
                start = file.read(_SCRIPT_READ)
            return start.decode(errors="replace") if start.startswith(b"#!") else ""
    return ""


def _shell_commands(command: Sequence[str]) -> Iterator[list[str]]:
    if os.path.basename(command[0]).endswith("sh") and len(command) > 2 and command[1].endswith("c"):
        with contextlib.suppress(ValueError):
            yield shlex.split(command[2])


def _isolating_flags(words: Sequence[str]) -> Iterator[str]:
    in_options = takes_value = False
    for word in words:
        if takes_value:
            takes_value = False
        elif in_options and (found := _ISOLATING.match(word)):
            yield found[1]
        elif in_options and re.fullmatch(r"-([bBdiOPqRsuvx]+|[WX].*)", word):
            takes_value = word in ("-W", "-X")
        else:
            in_options = _PYTHON.fullmatch(os.path.basename(word)) is not None


def watch_subprocesses() -> None:
    """Reports a Python that the program starts in such a way that it will not be guarded."""

    def popen(original: Any, /, self: Any, *arguments: Any, **named: Any) -> None:
        original(self, *arguments, **named)
        with contextlib.suppress(Exception):
            _check_child(self.args, os.environ if named.get("env") is None else named["env"])

    replace(subprocess.Popen, "__init__", popen)


def _check_child(arguments: object, environment: Mapping[str, str]) -> None:
    if isinstance(arguments, list | tuple):
        words = [os.fsdecode(word) for word in arguments]
        if _PYTHON.fullmatch(os.path.basename(words[0])):
            if flag := next(_isolating_flags(words), None):
                once(f"a child {words[0]} is NOT guarded: Python's -{flag} skips the launcher")
            elif VARIABLE not in environment or BOOT not in environment.get("PYTHONPATH", ""):
                once(f"a child {words[0]} is NOT guarded: it needs this process's PYTHONPATH and {VARIABLE}")
