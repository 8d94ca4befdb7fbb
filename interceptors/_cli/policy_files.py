"""The commands that check a policy file, explain it, or make one from a gRPC service config."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator

from .. import _checks as checks
from .._checks import PolicyError
from .._config import advice, document, protos, service_config, spelling
from .._config.document import Document
from .._config.policy import defaults, given
from .._config.schema import SIDES, fields_of
from .._config.table import EVERYTHING, Table, checked_key


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    check = commands.add_parser("check", help="validate a file, and warn of settings that cannot work")
    explain = commands.add_parser("explain", help="print a method's policy, and the key that set each field")
    for command in (check, explain):
        command.add_argument("file", metavar="FILE", help="a policy file, or a service config named *.json")
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            type=_imported,
            default=[],
            metavar="MODULE",
            help="a module that imports your protos, to check names against; may be repeated",
        )
    check.add_argument("--strict", action="store_true", help="exit with 1 on warnings too")
    explain.add_argument("method", type=_method, metavar="pkg.Service/Method")
    convert = commands.add_parser("convert", help="print a gRPC service config as a policy file")
    convert.add_argument("file", metavar="FILE", help="a service config, in JSON")
    check.set_defaults(run=_check)
    explain.set_defaults(run=_explain)
    convert.add_argument("--hedging", action="store_true", help="convert hedgingPolicy, which grpcio ignores")
    convert.set_defaults(run=_convert)


def _imported(module: str) -> str:
    try:
        inspect.getmembers(importlib.import_module(module))  # reading its members resolves lazy imports
    except (ImportError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{error}. Give a module's name, such as shop.orders_pb2") from error
    return module


def _method(written: str) -> str:
    with contextlib.suppress(PolicyError):
        if "/" in (method := checked_key(written)):
            return method
    raise argparse.ArgumentTypeError(f"{checks.shown(written)} must name a method, as shop.Stock/Get does")


def _load(arguments: argparse.Namespace) -> Document:
    is_json = arguments.file.lower().endswith(".json")
    return service_config.load(arguments.file) if is_json else document.from_toml(arguments.file)


def _warn(loaded: Document, doubts: list[tuple[spelling.Place, str]]) -> None:
    for place, text in doubts:
        print(f"warning: {loaded.source.message(place, text)}", file=sys.stderr)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _check(arguments: argparse.Namespace) -> int:
    loaded = _load(arguments)
    doubts = list(loaded.notes)
    for side, table in loaded.tables.items():
        doubts += advice.conflicts(side, table)
        if arguments.modules:
            doubts += advice.unknown_keys(side, table)
    _warn(loaded, doubts)
    counts = [_count(len(table.policies), f"{side} key") for side, table in loaded.tables.items()]
    fails = arguments.strict and not all(isinstance(text, document.Difference) for _, text in doubts)
    verdict = "fails --strict" if fails else "is valid"
    print(f"{arguments.file} {verdict}: {', '.join([*counts, _count(len(doubts), 'warning')])}")
    if not arguments.modules:
        print("To check the keys against your protos, add --import MODULE.")
    return 1 if fails else 0


def _explain(arguments: argparse.Namespace) -> int:
    loaded, method = _load(arguments), arguments.method
    if arguments.modules and not protos.is_imported(method):
        close = checks.nearest(method, [name for name in protos.imported_names() if "/" in name])
        fix = f". Did you mean {close}?" if close else ""
        print(f"warning: {method} is not a method of the imported protos{fix}", file=sys.stderr)
    sides = [side for side in SIDES if side in loaded.tables or not loaded.tables]
    print("\n\n".join("\n".join(_explained(side, loaded.table(side), method)) for side in sides))
    return 0


def _explained(side: str, table: Table, method: str) -> Iterator[str]:
    resolved, usual = table.resolve(method), defaults(table.kind)
    everywhere = table.resolve(EVERYTHING).values
    rows = [("field", "set by", "value")]
    for name, field in fields_of(table.kind).items():
        value, key = resolved.values[name], resolved.keys.get(name)
        origin = spelling.value(key) if key else "default"
        if key is None and value is None and (usual[name] or everywhere[name]) is not None:
            origin = "exempt"
        if key is None and name == "idempotent" and protos.declared_idempotent(method):
            value, origin = True, "the proto"
        text = spelling.setting(field, value)
        if name == "timeout" and value is not None and not resolved.own(name):
            text += "  (not for streams)"
        rows.append((name, origin, text))
    yield f"{side} {method}"
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, origin, text in rows:
        yield f"  {name:{first}}  {origin:{second}}  {text}"


def _convert(arguments: argparse.Namespace) -> int:
    loaded = service_config.load(arguments.file, hedging=arguments.hedging)
    _warn(loaded, loaded.notes)
    table, blocks = loaded.table("client"), []
    fields = fields_of(table.kind)
    for key, policy in table.policies.items():
        lines = [f"{name} = {spelling.setting(fields[name], each)}" for name, each in given(policy).items()]
        blocks.append("\n".join([f"[client.{spelling.value(key)}]", *lines]))
    print("\n\n".join(blocks) or "[client]")
    return 0
