"""The handler's part of a script, as each kind of function that grpcio accepts."""

import asyncio
import contextlib
import contextvars
from types import SimpleNamespace

import grpc

from .scripts import Cue, finish, settled

_MINE = contextvars.ContextVar("mine", default=None)
_ABILITIES = ("is_active", "add_callback", "add_done_callback", "abort_with_status", "code", "read", "peer")


async def _receive(script, requests, context):
    if script.handler_style == "read_write":
        message = await context.read()
        return None if message is grpc.aio.EOF else message
    return await anext(requests, None) if script.server == "aio" else next(requests, None)


async def _await_departure(play, context):
    if play.script.server == "aio":
        await Cue().wait(on_loop=True)  # ends by cancellation
    elif play.script.server == "plain":
        play.caller_done.block()  # such a handler is told nothing
    else:
        gone = Cue()
        if context.add_callback(gone.give):
            gone.block()
        play.handler_saw.append(("active", context.is_active()))


async def _end(script, context):
    ending, status = script.ending, (script.code, script.details)
    if ending.startswith("set_code"):
        context.set_code(script.code)
    if ending.startswith("set_"):
        context.set_details(script.details)
    if ending.endswith("crash"):
        raise type(script.crash)(*script.crash.args)
    if ending == "abort":
        await settled(context.abort(*status))
    elif ending == "caught_abort":
        with contextlib.suppress(Exception):
            await settled(context.abort(*status))
    elif ending == "abort_with_trailers":
        await context.abort(*status, trailing_metadata=script.trailers)
    elif ending == "abort_with_status":
        rich = SimpleNamespace(code=script.code, details=script.details, trailing_metadata=script.trailers)
        await settled(context.abort_with_status(rich))


async def _perform(play, request, context):
    """Yields the responses."""
    script, saw = play.script, play.handler_saw.append
    left = context.time_remaining()
    saw(("metadata", [tuple(pair) for pair in context.invocation_metadata()]))
    saw(("deadline", left is not None and left < 1e6))
    saw(("abilities", [name for name in _ABILITIES if hasattr(context, name)]))
    saw(("request", None if script.streams_requests else request))
    _MINE.set(play)
    try:
        for step, value in script.steps:
            if step in ("request", "half_close"):
                saw((step, await _receive(script, request, context)))
            elif step in ("response", "unread_response"):
                yield value
                saw(("own context", _MINE.get() is play))
            elif step == "trailers":
                context.set_trailing_metadata(value)
            else:
                await settled(context.send_initial_metadata(value))
        play.handler_ready.give()
        if script.caller_ends:
            await _await_departure(play, context)
            if script.server == "sync" and script.streams_responses:
                yield b"unheard"
                saw("went on")
        else:
            await play.caller_ready.wait(on_loop=script.server == "aio")
            await _end(script, context)
        if script.ending == "unserializable":
            yield "not bytes"
        elif not script.streams_responses:
            yield b"answer"
    except (Exception, asyncio.CancelledError, GeneratorExit) as error:
        saw(("raised", type(error).__name__))
        raise
    finally:
        if script.server != "plain":
            saw(("status", context.code(), context.details(), tuple(context.trailing_metadata() or ())))
        play.handler_done.give()


def _behavior(play):
    async def coroutine(request, context):
        return [response async for response in _perform(play, request, context)][-1]

    async def writer(request, context):
        async with contextlib.aclosing(_perform(play, request, context)) as responses:
            async for response in responses:
                await context.write(response)

    async def async_generator(request, context):
        async with contextlib.aclosing(_perform(play, request, context)) as responses:
            async for response in responses:
                yield response

    def function(request, context):
        return finish(coroutine(request, context))

    def generator(request, context):
        responses = _perform(play, request, context)
        try:
            while True:
                try:
                    yield finish(anext(responses))
                except StopAsyncIteration:
                    return
        finally:
            finish(responses.aclose())

    script = play.script
    if script.server != "aio":
        return generator if script.streams_responses else function
    if script.streams_responses:
        return writer if script.handler_style == "read_write" else async_generator
    return coroutine


class Stage(grpc.GenericRpcHandler):
    """Serves each play once, under a method name of its own."""

    def __init__(self):
        self.plays = {}

    def service(self, handler_call_details):
        play = self.plays.pop(handler_call_details.method)
        make = getattr(grpc, f"{play.script.shape}_rpc_method_handler")
        return make(_behavior(play), response_serializer=lambda message: b"" + message)
