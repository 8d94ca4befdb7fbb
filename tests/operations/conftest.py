import pytest

from tests.operations.echo import Echo
from tests.support.rig import Rig


@pytest.fixture
def ops():
    with Rig() as rig:
        yield Echo(rig)
