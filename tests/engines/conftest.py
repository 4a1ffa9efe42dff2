import pytest
from lan import Lan


@pytest.fixture
def lan():
    with Lan() as made:
        yield made
