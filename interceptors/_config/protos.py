"""What the imported protobuf modules say about a method."""

from __future__ import annotations

import functools
import re
import sys
from types import ModuleType

from google.protobuf import descriptor, descriptor_pb2, descriptor_pool

_PATH = re.compile(r"/([\w.]+)/(\w+)")


def find_service(name: str) -> descriptor.ServiceDescriptor | None:
    try:
        service: descriptor.ServiceDescriptor = descriptor_pool.Default().FindServiceByName(name)
    except (KeyError, TypeError, ValueError):  # the name may be any text that a caller sent
        return None
    return service if service.full_name == name else None  # an older protobuf stops reading at a null


def find_method(method: str) -> descriptor.MethodDescriptor | None:
    service_name, _, name = method.removeprefix("/").partition("/")
    service = find_service(service_name)
    found = None if service is None else service.methods_by_name.get(name)
    return found if found is not None and found.name == name else None


def is_unary(method: descriptor.MethodDescriptor) -> bool:
    return not (method.client_streaming or method.server_streaming)


def declared_idempotent(method: str) -> bool:
    found = find_method(method)
    unknown = descriptor_pb2.MethodOptions.IDEMPOTENCY_UNKNOWN
    return found is not None and found.GetOptions().idempotency_level != unknown


def has_no_side_effects(method: str) -> bool:
    found = find_method(method)
    level = descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS
    return found is not None and found.GetOptions().idempotency_level == level


def is_imported(key: str) -> bool:
    """Whether an imported module defines "pkg.Service" or "pkg.Service/Method"."""
    return bool(find_method(key) or find_service(key)) or key in _cloud_client_names()


def imported_names() -> list[str]:
    """Every service and method of the imported modules, as keys. The pool itself cannot be listed."""
    names = sorted(_cloud_client_names())
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("DESCRIPTOR")
        if isinstance(file, descriptor.FileDescriptor):
            for service in file.services_by_name.values():
                names += [
                    service.full_name,
                    *(f"{service.full_name}/{each.name}" for each in service.methods),
                ]
    return names


def _cloud_client_names() -> set[str]:
    """Google's generated clients use proto-plus, which gives the descriptor pool messages but no services."""
    transports = [module for name, module in sys.modules.copy().items() if name.endswith(".transports.grpc")]
    return {name for module in transports for kind in _classes(module) for name in _names_in(kind)}


def _classes(module: ModuleType) -> list[type]:
    return [each for each in list(getattr(module, "__dict__", {}).values()) if isinstance(each, type)]


@functools.cache
def _names_in(transport: type) -> list[str]:
    """A transport class has a property for each method, whose code holds the method's path."""
    names = []
    for member in vars(transport).values():
        code = getattr(member.fget, "__code__", None) if isinstance(member, property) else None
        for constant in code.co_consts if code else ():
            if isinstance(constant, str) and (path := _PATH.fullmatch(constant)):
                names += [path[1], f"{path[1]}/{path[2]}"]
    return names
