"""The commands that check policy files, explain them, or make one from a gRPC service config."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping

from .. import _checks as checks
from .._checks import PolicyError
from .._config import advice, document, protos, service_config, spelling
from .._config.document import Document
from .._config.policy import defaults, given
from .._config.schema import SIDES, Field, fields_of
from .._config.table import EVERYTHING, checked_key


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    check = commands.add_parser("check", help="validate policy files, and warn of settings that cannot work")
    explain = commands.add_parser("explain", help="print a method's policy, and what set each field")
    for command in (check, explain):
        command.add_argument(
            "files",
            nargs="+",
            metavar="FILE",
            help="policy files, of which later ones win; or one service config named *.json",
        )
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
    explain.add_argument("--target", help="the channel's target, for client keys that end in @pattern")
    convert = commands.add_parser("convert", help="print a gRPC service config as a policy file")
    convert.add_argument("file", metavar="FILE", help="a service config, in JSON")
    check.set_defaults(run=_check)
    explain.set_defaults(run=_explain)
    convert.add_argument("--hedging", action="store_true", help="convert hedgingPolicy, which grpcio ignores")
    convert.set_defaults(run=_convert)


def _imported(module: str) -> str:
    if "" not in sys.path:  # a console script, unlike `python -m`, does not look in the current folder
        sys.path.append("")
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
    files = arguments.files
    if not (configs := [file for file in files if file.lower().endswith(".json")]):
        return document.from_toml(files)
    if len(files) > 1:
        raise PolicyError(
            f"{configs[0]}: a service config cannot be layered. Use `convert` to make it a policy file"
        )
    return service_config.load(files[0])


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
    if len(loaded.files) > 1:
        print(*_merged(loaded), sep="\n")
    counts = [_count(len(table.policies), f"{side} key") for side, table in loaded.tables.items()]
    fails = arguments.strict and not all(isinstance(text, document.Difference) for _, text in doubts)
    verdict = "fails --strict" if fails else "is valid"
    print(f"{' + '.join(arguments.files)} {verdict}: {', '.join([*counts, _count(len(doubts), 'warning')])}")
    if not arguments.modules:
        print("To check the keys against your protos, add --import MODULE.")
    return 1 if fails else 0


def _merged(loaded: Document) -> Iterator[str]:
    """Every field that the files set, with the file that set it."""
    for side, table in loaded.tables.items():
        fields = fields_of(table.kind)
        for key, policy in table.policies.items():
            yield f"[{spelling.place((side, key))}]"
            yield from _aligned(
                [
                    row
                    for name, value in given(policy).items()
                    for row in _settings(loaded, (side, key, name), fields[name], value)
                ]
            )
            yield from (f"  note: {text}" for text in _exceptions(loaded, side, key))


def _exceptions(loaded: Document, side: str, key: str) -> Iterator[str]:
    """The fields in which a later file's wider key does not win, as its author may expect it to."""
    table, source = loaded.table(side), loaded.source
    for wide in table.wider_keys(key):
        later = given(table.policies[wide])
        for field, value in given(table.policies[key]).items():
            place = side, wide, field
            is_later = source.position(place) > source.position((side, key, field))
            if is_later and later.get(field, value) != value:
                wider = f"{spelling.value(wide)} in {source.where(place)}"
                yield f"this {field} wins over that of the wider {wider}"


def _settings(
    loaded: Document, place: spelling.Place, field: Field, value: object
) -> Iterator[tuple[str, str, str]]:
    """A field's name, origin and value. A table that several files wrote has a row for each setting."""
    written: object = loaded.data
    for part in place:
        written = written.get(part) if isinstance(written, Mapping) else None
    if isinstance(written, Mapping) and field.table and _is_mixed(loaded, place, written):
        for name in written:
            yield from _settings(loaded, (*place, name), fields_of(field.table)[name], getattr(value, name))
    else:
        yield spelling.place(place[2:]), str(loaded.source.where(place)), spelling.brief(field, value)


def _is_mixed(loaded: Document, place: spelling.Place, written: Mapping[str, object]) -> bool:
    return any(
        loaded.source.position((*place, name)) != loaded.source.position(place)
        or (isinstance(each, Mapping) and _is_mixed(loaded, (*place, name), each))
        for name, each in written.items()
    )


def _aligned(rows: list[tuple[str, str, str]]) -> Iterator[str]:
    first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return (f"  {name:{first}}  {origin:{second}}  {text}" for name, origin, text in rows)


def _explain(arguments: argparse.Namespace) -> int:
    loaded, method = _load(arguments), arguments.method
    if arguments.modules and not protos.is_imported(method):
        close = checks.nearest(method, [name for name in protos.imported_names() if "/" in name])
        fix = f". Did you mean {close}?" if close else ""
        print(f"warning: {method} is not a method of the imported protos{fix}", file=sys.stderr)
    sides = [side for side in SIDES if side in loaded.tables or not loaded.tables]
    print("\n\n".join("\n".join(_explained(loaded, side, method, arguments.target)) for side in sides))
    return 0


def _explained(loaded: Document, side: str, method: str, target: str | None) -> Iterator[str]:
    table = loaded.table(side)
    resolved, usual = table.resolve(method, target), defaults(table.kind)
    everywhere = table.resolve(EVERYTHING, target).values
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
        elif name == "first_message_timeout" and (why := advice.first_message_untimed(resolved)):
            text += f"  (no effect: {why})"
        elif name == "affinity" and value is not None:
            text += "  (only with guard.channel or --replicas)"
        if key is None or len(loaded.files) == 1:
            rows.append((name, origin, text))
        elif (settings := list(_settings(loaded, (side, key, name), field, value)))[0][0] == name:
            rows.append((name, f"{origin} in {settings[0][1]}", text))
        else:
            rows += [(part, f"{origin} in {where}", spelled) for part, where, spelled in settings]
    yield f"{side} {method}" + (f" at {target}" if target and side == "client" else "")
    yield from _aligned(rows)
    if not target and (skipped := table.limited_keys(method)):
        yield f"  Give --target to apply {', '.join(map(spelling.value, skipped))}."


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
