import contextlib
from functools import partial

import pytest

from tests.idempotency.serving import Bank


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def served(stack):
    """`served(kind, handler, *layers)` starts a server and returns its caller."""
    return partial(Bank, stack)
