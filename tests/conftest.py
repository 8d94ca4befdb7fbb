import fcntl
import gc
import os
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

from interceptors import _log as log
from interceptors import _scope
from interceptors.idempotency._writer import Writer
from tests.support.components import Postgres, Redis
from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    """Each worker has its own fixtures, so the tests that share a broker go to one worker."""
    for item in items:
        if "kafka" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("kafka"))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before pytest-timeout starts the test's clock
def pytest_runtest_protocol(item):
    """The workers share a lock. A test that is marked `alone` holds the door until the others have left."""
    own_folder = item.config.option.basetemp
    if not own_folder or "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    shared = Path(own_folder).parent
    with open(shared / "door.lock", "w") as door, open(shared / "room.lock", "w") as room:
        fcntl.flock(door, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(door, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(room, fcntl.LOCK_UN)  # closing would not do, if the test has forked


def pytest_collection_finish():
    """Full collections would walk every module and test, stalling the servers' threads each time."""
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres(fsync=False) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(params=["sync", "aio"])
def rig(request):
    """Clients and servers of one kind. tests/conformance mixes them."""
    with Rig(request.param, request.param) as rig:
        yield rig


@pytest.fixture(autouse=True)
def every_topic_may_log():
    """What one test logged must not silence the next."""
    log._topics.clear()


@pytest.fixture(autouse=True)
def older_threads():
    """It is automatic so that it comes before the fixtures that start the test's own."""
    return set(threading.enumerate()) - {threading.current_thread()}


@pytest.fixture
def own_log(caplog, older_threads):
    """`caplog` for a test that counts its lines: without those of earlier tests' threads and garbage."""
    collector = None

    def note(phase, info):
        nonlocal collector
        collector = threading.get_ident() if phase == "start" else None

    def is_own(record):
        return record.thread != collector and threading.current_thread() not in older_threads

    gc.callbacks.append(note)
    with caplog.filtering(SimpleNamespace(filter=is_own)):
        yield caplog
    gc.callbacks.remove(note)


@pytest.fixture(autouse=True)
def no_inherited_call():
    """gRPC gives each call a context of its own, but a test that calls a guarded handler itself does not."""
    yield
    _scope.CURRENT.set(_scope.EMPTY)


@pytest.fixture(autouse=True)
def no_writes_left_retrying():
    """A write to a store that a test has stopped is retried for a lease, and would log in later tests."""
    writers, make = [], Writer.__init__

    def noting(writer, *arguments):
        make(writer, *arguments)
        writers.append(weakref.ref(writer))

    with mock.patch.object(Writer, "__init__", noting):
        yield
    for writer in filter(None, (ref() for ref in writers)):
        writer._put = lambda outcome: None
