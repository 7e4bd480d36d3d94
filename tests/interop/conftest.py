import pytest

from tests.support.backends import need


@pytest.fixture
def torch():
    return need("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    """A device on which PyTorch has tensors."""
    if request.param == "cuda":
        request.getfixturevalue("cuda_torch")
    return request.param
