"""What the imported protobuf modules say about a method."""

from __future__ import annotations

import sys

from google.protobuf import descriptor, descriptor_pb2, descriptor_pool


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


def declared_idempotent(method: str) -> bool:
    found = find_method(method)
    unknown = descriptor_pb2.MethodOptions.IDEMPOTENCY_UNKNOWN
    return found is not None and found.GetOptions().idempotency_level != unknown


def imported_names() -> list[str]:
    """Every service and method of the imported modules, as keys. The pool itself cannot be listed."""
    names = []
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("DESCRIPTOR")
        if isinstance(file, descriptor.FileDescriptor):
            for service in file.services_by_name.values():
                names += [
                    service.full_name,
                    *(f"{service.full_name}/{each.name}" for each in service.methods),
                ]
    return names
