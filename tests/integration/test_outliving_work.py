"""What a call passes on ends with its handler. What the program's own blocks set does not."""

import contextlib
import contextvars
import time

import pytest

from interceptors import ServerPolicy, deadline, priority
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, Rig, failing

TRUSTING = {"*": ServerPolicy(trust_priority=True)}


@pytest.fixture(params=["sync", "aio", "plain"])
def rig(request):
    with Rig("sync" if request.param == "sync" else "aio", request.param) as rig:
        yield rig


class Worker:
    """Work that a handler starts, with a copy of its context as a task would have."""

    def __init__(self, rig, then=lambda: b"ok", block=contextlib.nullcontext, policies=TRUSTING):
        self.leaf, self.context = rig.server(policies=TRUSTING), None
        self._onward = rig.client(self.leaf)

        def handler(visit):
            with block():
                self.context = contextvars.copy_context()
            return then()

        self.server = rig.server(handler, policies)
        self.client = rig.client(self.server, guard=None)

    def start(self, shape="UU", **options):
        pending = self.client.start(shape, metadata=[("x-request-priority", "high")], **options)
        eventually(lambda: self.context is not None)
        return pending

    def call(self, **options):
        """Returns what a call of the worker's now brings to the next service."""
        assert self.context.run(self._onward.call, **options).code is Code.OK
        visit = self.leaf.visits[-1]
        return visit.remaining, visit.metadata.get("x-request-priority")

    def outlives(self):
        eventually(lambda: self.context.run(deadline.remaining) is None)
        return self.call()


def abort():
    raise Abort(Code.NOT_FOUND)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("then", [lambda: b"ok", abort, lambda: 1 / 0], ids=["returns", "aborts", "crashes"])
def test_it_inherits_nothing_however_the_handler_ends(rig, shape, then):
    worker = Worker(rig, then)
    worker.start(shape, timeout=600).result()
    assert worker.outlives() == (None, None)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_inherits_until_the_handler_ends_and_then_not_even_its_cancellation(rig, shape):
    release = rig.event()
    worker = Worker(rig, lambda: release.wait(WAIT) and b"ok")
    pending = worker.start(shape, timeout=600)
    assert worker.call() == (pytest.approx(600, rel=0.1), "high")
    pending.cancel()
    eventually(
        lambda: pending.done() and (rig.server_kind == "plain" or worker.server.visits[0].ended.is_set())
    )
    release.set()
    assert worker.outlives() == (None, None)


def test_an_observed_call_passes_nothing_on_either(rig):
    worker = Worker(rig, policies={"*": ServerPolicy(enforce=False, trust_priority=True)})
    worker.start(timeout=600).result()
    assert worker.outlives() == (None, None)


def test_the_programs_own_blocks_stay_in_force(rig):
    @contextlib.contextmanager
    def own():
        with deadline.after(6000), priority("low"):
            yield

    worker = Worker(rig, block=own)
    worker.start(timeout=600).result()
    eventually(lambda: worker.context.run(deadline.remaining) > 1000)
    assert worker.call() == (pytest.approx(6000, rel=0.1), "low")


def test_a_detached_block_keeps_the_calls_priority_only_while_the_handler_runs(rig):
    release = rig.event()
    worker = Worker(rig, lambda: release.wait(WAIT) and b"ok", deadline.detached)
    pending = worker.start(timeout=600)
    assert worker.call() == (None, "high")
    release.set()
    pending.result()
    eventually(lambda: worker.call() == (None, None))


def test_a_bound_function_keeps_the_calls_deadline(rig):
    bound = []
    worker = Worker(rig, lambda: bound.append(deadline.bind(deadline.remaining)) or b"ok")
    worker.start(timeout=600).result()
    worker.outlives()
    assert bound[0]() == pytest.approx(600, rel=0.1)


def test_it_may_pass_on_the_stale_metadata_of_its_call(rig):
    worker = Worker(rig)
    worker.start(timeout=600).result()
    worker.outlives()
    assert worker.call(metadata=[("x-request-deadline", str(int((time.time() - 5) * 1e6)))]) == (None, None)


def test_its_outages_are_not_blamed_on_a_later_call(rig):
    onward, first = rig.client(rig.server(failing(Code.UNAVAILABLE))), []

    def handler(visit):
        if not first:
            first.append(contextvars.copy_context())
            return b"ok"
        assert first[0].run(onward.call).code is Code.UNAVAILABLE
        raise Abort(Code.NOT_FOUND)

    client = rig.client(rig.server(handler), guard=None)
    assert client.call().code is Code.OK
    outcome = client.call()
    assert (outcome.code, outcome.trailers) == (Code.NOT_FOUND, {})
