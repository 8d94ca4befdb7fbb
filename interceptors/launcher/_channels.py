"""The channel that a launched program gets in place of grpcio's. It makes stubs, adding no work to calls."""

from __future__ import annotations

from typing import Any, Self

import grpc
from grpc import aio

_TELEMETRY = "/opentelemetry.proto.collector."  # a guarded export would make a span to export
_DEEPEST = 16  # wrappers around a channel


class _Launched:
    def __init__(self, plain: Any, guarded: Any, *, spread: bool = False) -> None:
        """With `spread`, `guarded` has connections of its own, and `plain` connects only if it is called."""
        self._launch_plain = plain
        self._launch_guarded = guarded
        self._launch_opened = [guarded, plain] if spread else [guarded]  # to close

    def __getattr__(self, name: str) -> Any:
        """SDKs reach into the private parts of the channel that they have made."""
        return getattr(object.__getattribute__(self, "_launch_plain"), name)

    def _for(self, method: str) -> Any:
        return self._launch_plain if str(method).startswith(_TELEMETRY) else self._launch_guarded

    def unary_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._for(method).unary_unary(method, *arguments, **named)

    def unary_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._for(method).unary_stream(method, *arguments, **named)

    def stream_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._for(method).stream_unary(method, *arguments, **named)

    def stream_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return self._for(method).stream_stream(method, *arguments, **named)


class Channel(_Launched, grpc.Channel):
    def subscribe(self, callback: Any, try_to_connect: Any = None) -> None:
        self._launch_guarded.subscribe(callback, try_to_connect)

    def unsubscribe(self, callback: Any) -> None:
        self._launch_guarded.unsubscribe(callback)

    def close(self) -> None:
        for channel in self._launch_opened:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AioChannel(_Launched, aio.Channel):
    def get_state(self, try_to_connect: bool = False) -> Any:
        return self._launch_guarded.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._launch_guarded.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._launch_guarded.channel_ready()

    async def close(self, grace: float | None = None) -> None:
        for channel in self._launch_opened:
            await channel.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def without_our_guard(channel: Any) -> Any:
    """Takes the launcher's guard off a channel that the program is about to guard itself.

    Wrappers round the launcher's channel cannot be rebuilt, so its guard is then removed for all its users.
    """
    if isinstance(channel, _Launched):
        return channel._launch_plain
    layer = [channel]
    for _ in range(_DEEPEST):
        held = [each for wrapper in layer for each in getattr(wrapper, "__dict__", {}).values()]
        for ours in [each for each in held if isinstance(each, _Launched)]:
            ours._launch_guarded = ours._launch_plain
        layer = [each for each in held if isinstance(each, grpc.Channel | aio.Channel)]
    return channel
