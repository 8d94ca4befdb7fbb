"""The status service. It takes an Empty, and answers with a StringValue that holds JSON."""

from __future__ import annotations

import asyncio
import json
import os
import re
import secrets
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from .. import _checks as checks
from .._guards import _GUARDS, ClientGuard, Guard, ServerGuard
from .._policies.traffic import Traffic
from .._private import LOST, grpcio
from . import _settings

SERVICE = "grpc_guards.v1.Status"
METHOD = f"{SERVICE}/Get"
_TOKEN = secrets.token_hex(8)  # with the pid, it tells apart the processes of all hosts
# A line that does not parse may hold anything, such as half a password. The process's own log quotes it.
_QUOTED_LINE = re.compile(r"(: not valid TOML: .*)\n {4}.*")


def add_to_server(
    server: grpc.Server | grpc.aio.Server, guards: Iterable[ServerGuard | ClientGuard] | None = None
) -> None:
    """Serves the status of `guards`, or of every guard in the process. Call it before the server starts.

    The server's interceptors apply, so whoever they let in may read it. From now on guards count their calls.
    """
    if not isinstance(server, grpc.Server | grpc.aio.Server):
        raise checks.wrong("add_to_server: server", server, "a grpc.Server or a grpc.aio.Server")
    chosen = list(guards) if isinstance(guards, Iterable) else guards
    if chosen is not None and not (isinstance(chosen, list) and all(isinstance(g, Guard) for g in chosen)):
        raise checks.wrong("add_to_server: guards", guards, "a list of guards, or None for all")
    count_calls()
    pool = ThreadPoolExecutor(2, "guard-status")  # the server's own may be full

    def get(request: object = None, context: object = None) -> StringValue:
        return StringValue(value=json.dumps(report(chosen)))

    async def aio_get(request: object, context: object) -> StringValue:
        return await asyncio.get_running_loop().run_in_executor(pool, get)

    grpcio.direct(get, None, pool)
    handler: Any = grpc.unary_unary_rpc_method_handler(
        aio_get if isinstance(server, grpc.aio.Server) else get,
        response_serializer=StringValue.SerializeToString,
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Get": handler})])


def count_calls() -> None:
    if not Traffic.wanted:
        Traffic.wanted = True
        for guard in _every_guard():
            guard._plans.plan_again()


def _every_guard() -> list[Guard[Any, Any]]:
    return list(_GUARDS.copy())


def report(guards: Iterable[Guard[Any, Any]] | None) -> dict[str, Any]:
    states = [_state(guard) for guard in (_every_guard() if guards is None else guards)]
    states.sort(key=lambda state: (state["side"] != "server", state["name"] or ""))
    _drop_keys_known_elsewhere(states)
    return {
        "pid": os.getpid(),
        "id": f"{_TOKEN}-{os.getpid()}",
        "program": _program(),
        "guards": states,
        "lost": dict(LOST),
    }


def _drop_keys_known_elsewhere(states: list[dict[str, Any]]) -> None:
    """Under the launcher each target's guard has the whole file, and calls only its own part of it."""
    known = {
        (state["side"], key)
        for state in states
        for key in state["policies"]["in_force"].keys() - state["unknown_keys"]
    }
    for state in states:
        state["unknown_keys"] = [key for key in state["unknown_keys"] if (state["side"], key) not in known]


def _program() -> str:
    """The module or the script that was run. Its folder and its arguments are left out."""
    module = getattr(sys.modules.get("__main__"), "__spec__", None)
    name: str = module.name if module else os.path.basename(sys.argv[0] if sys.argv else "")
    return "python" if name in ("", "-", "-c") else name.removesuffix(".__main__")


def _state(guard: Guard[Any, Any]) -> dict[str, Any]:
    state, parts, table = guard.snapshot(), guard._plans.states, guard._plans.table
    state["methods"].pop(METHOD, None)
    if error := state["policies"]["error"]:
        state["policies"]["error"] = _QUOTED_LINE.sub(r"\1", error)
    traffic = parts.each("traffic")
    for name, method in state["methods"].items():
        method["traffic"] = (traffic.get(name) or Traffic(parts.clock)).snapshot()
        called, target = guard._plans._made_for.get(name, (name, None))
        method["settings"] = _settings.of_method(table, called, target or parts.target)
    name = parts.telemetry.labels.get("guard.name")
    return {"side": guard._side, "name": name, "id": id(guard), **state}
