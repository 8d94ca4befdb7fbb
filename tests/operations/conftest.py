import pytest

from tests.operations.serving import Rig


@pytest.fixture
def ops():
    rig = Rig()
    yield rig
    rig.close()
