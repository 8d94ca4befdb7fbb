"""What the imported protobuf modules say about a method."""

from __future__ import annotations

from google.protobuf import descriptor, descriptor_pb2, descriptor_pool


def find_service(name: str) -> descriptor.ServiceDescriptor | None:
    try:
        service: descriptor.ServiceDescriptor = descriptor_pool.Default().FindServiceByName(name)
    except (KeyError, TypeError, ValueError):  # the name may be any text that a caller sent
        return None
    return service


def find_method(method: str) -> descriptor.MethodDescriptor | None:
    service_name, _, name = method.removeprefix("/").partition("/")
    service = find_service(service_name)
    return None if service is None else service.methods_by_name.get(name)


def declared_idempotent(method: str) -> bool:
    found = find_method(method)
    unknown = descriptor_pb2.MethodOptions.IDEMPOTENCY_UNKNOWN
    return found is not None and found.GetOptions().idempotency_level != unknown
