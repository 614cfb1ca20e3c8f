import paddle
import pytest


@pytest.fixture(autouse=True)
def fresh_names():
    """Number layers from 0 in every test, as a new process would."""
    with paddle.utils.unique_name.guard():
        yield
