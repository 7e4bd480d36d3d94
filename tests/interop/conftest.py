import pytest

from tests.support.backends import need, unavailable


@pytest.fixture
def torch():
    return need("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    """A device on which PyTorch has tensors."""
    if request.param == "cuda":
        request.getfixturevalue("cuda_torch")
    return request.param


@pytest.fixture
def jax():
    return need("jax")


@pytest.fixture(params=["cpu", "cuda"])
def platform(request, jax):
    """The test's arrays are made there."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        if jax.default_backend() != "gpu":
            unavailable("cuda-peers", "this JAX has no CUDA support")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
