"""Writes a scenario's settings as code, from the very objects that it ran with."""

from __future__ import annotations

import dataclasses
import inspect

from ..plan import NOTICE, TOPIC, Direct, Hop, Plain, Plan


def describe(plan: Plan) -> str:
    hops = {"client": plan.client, "A": plan.a, "B": plan.b, "C": plan.c}
    alike: dict[str, list[str]] = {}
    for name, hop in hops.items():
        alike.setdefault(_hop(hop, calls_out=name != "C"), []).append(name)
    if isinstance(plan.events, Direct):
        alike[f"commit, then call the receiver, up to {plan.events.attempts} attempts"] = ["C's events"]
    elif plan.events is not None:
        alike[f'outbox.add(connection, "{TOPIC}", receipt)'] = ["C's events"]
    if plan.replicas > 1:
        spread = "round_robin" if isinstance(plan.b, Plain) else "guard.channel(addresses)"
        stop = "server.stop(None)" if isinstance(plan.c, Plain) else f"guard.drain(server, notice={NOTICE:g})"
        alike[f"B calls them with {spread}\non SIGTERM: {stop}"] = [f"C's {plan.replicas} replicas"]
    return "\n\n".join(f"# {', '.join(names)}\n{text}" for text, names in alike.items() if text)


def _hop(hop: Hop, *, calls_out: bool) -> str:
    if isinstance(hop, Plain):
        loop = f", up to {hop.attempts} attempts" if hop.attempts > 1 else ", no retries"
        return f"timeout={hop.timeout:g} on each call{loop}" if calls_out else ""
    lines = [
        f"{guard}({{\n" + "".join(f'  "{key}": {_code(policy)},\n' for key, policy in policies.items()) + "})"
        for guard, policies in (("ServerGuard", hop.inbound), ("ClientGuard", hop.outbound))
        if policies
    ]
    if hop.deduplicate:
        lines.append(f"Deduplicator({list(hop.deduplicate)}, scope=...)".replace("'", '"'))
    return "\n".join(lines) or "guards with their defaults"


def _code(value: object) -> str:
    """Like `repr`, less the arguments that have their default."""
    if callable(value):
        return "..."
    if isinstance(value, frozenset):
        return repr(sorted(value)).replace("'", '"')
    if not dataclasses.is_dataclass(value):
        return repr(value)
    shown = [
        f"{name}={_code(getattr(value, name))}"
        for name, parameter in inspect.signature(type(value)).parameters.items()
        if getattr(value, name) != parameter.default
    ]
    return f"{type(value).__name__}({', '.join(shown)})"
