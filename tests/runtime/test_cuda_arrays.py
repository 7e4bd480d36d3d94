"""Arrays on a CUDA device: `DeviceArray`, PyTorch's, CuPy's, JAX's, and those known only by a protocol."""

import gc

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, need, unavailable
from tests.support.tensors import counting, packed, poisoned, raw

X = counting(2, 7, 5, 9)


class Described:
    """Nothing but `__cuda_array_interface__`."""

    def __init__(self, array, **changes):
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class Exported:
    """Nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def jax(cuda):
    jax = need("jax")
    if jax.default_backend() != "gpu":
        unavailable("cuda-peers", "this JAX has no CUDA support")
    return jax


def test_a_host_source_gives_a_device_array(cuda):
    result = rs.convert(X, "NCHW", "NCHW4c", dtype="float16", device="cuda")
    expected = packed(X).astype("float16")
    assert (type(result), result.device) == (rs.DeviceArray, "cuda:0")
    for name in ("shape", "strides", "dtype", "ndim", "size", "nbytes"):
        assert getattr(result, name) == getattr(expected, name)
    interface = result.__cuda_array_interface__
    assert (interface["version"], interface["typestr"], interface["strides"]) == (3, "<f2", None)
    assert interface["stream"] != 0
    oracle.assert_same(cuda.get(result), expected)


def test_a_device_array_comes_back_only_when_asked(cuda):
    there = rs.convert(X, "NCHW", "NCHW", device="cuda")
    assert type(rs.convert(there, "NCHW", "NHWC")) is rs.DeviceArray
    oracle.assert_same(rs.convert(there, "NCHW", "NCHW", device="cpu"), X)
    with pytest.raises(rs.ArgumentTypeError, match='device="cpu"'):
        np.asarray(there)
    with pytest.raises(BufferError):
        there.__dlpack__(dl_device=(1, 0))


@pytest.mark.parametrize("wrap", [Described, Exported])
def test_an_array_known_only_by_a_protocol(cuda, wrap):
    x, memory = cuda.put(X[:, ::2]), cuda.put(poisoned(2, 1, 5, 9, 4))
    result = rs.convert(wrap(x), "NCHW", "NCHW4c")
    assert type(result) is rs.DeviceArray
    oracle.assert_same(cuda.get(result), packed(X[:, ::2]))
    out = wrap(memory)
    assert rs.convert(wrap(x), "NCHW", "NCHW4c", out=out) is out
    oracle.assert_same(cuda.get(memory), packed(X[:, ::2]))
    oracle.assert_same(rs.permute(wrap(x), (0, 1, 2, 3), device="cpu"), X[:, ::2])


def test_the_interfaces_read_only_flag(cuda):
    memory = cuda.put(poisoned(*X.shape))
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(
            X, "NCHW", "NCHW", out=Described(memory, data=(memory.__cuda_array_interface__["data"][0], True))
        )
    assert (raw(cuda.get(memory)) == POISON).all()


def test_results_that_are_dropped_give_their_memory_back(cuda):
    x, fmt = cuda.put(counting(2, 2)), rs.Format("HW", strides={"H": 1 << 26})
    *_, total = need("cuda.bindings.driver", "cuda").cuMemGetInfo()
    for _ in range(total >> 26):
        result = rs.convert(x, "HW", fmt)
    assert rs.convert(result, fmt, "HW", sizes={"H": 2, "W": 2}, device="cpu").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_pytorch_takes_a_device_array_without_a_copy(cuda_torch, dtype):
    there = rs.convert(X % 8, "NCHW", "NHWC", dtype=dtype, device="cuda")
    tensor, address = cuda_torch.from_dlpack(there), there.__cuda_array_interface__["data"][0]
    del there
    gc.collect()
    rs.convert(-X, "NCHW", "NHWC", dtype=dtype, device="cuda").synchronize()
    assert (tensor.data_ptr(), tensor.dtype) == (address, getattr(cuda_torch, dtype))
    assert tensor.tolist() == (X % 8).transpose(0, 2, 3, 1).tolist()


def test_tensors_stay_tensors_on_either_side(cuda_torch):
    host = cuda_torch.from_numpy(X)
    for x in (host, host.pin_memory(), host.cuda().contiguous(memory_format=cuda_torch.channels_last)):
        there = rs.convert(x, "NCHW", "NCHW4c", dtype=cuda_torch.float16, device=cuda_torch.device("cuda"))
        assert (there.is_cuda, there.dtype) == (True, cuda_torch.float16)
        assert there.tolist() == packed(X).tolist()
        back = rs.convert(there, "NCHW4c", "NCHW", sizes={"C": 7}, dtype="float32", device="cpu")
        assert cuda_torch.equal(back, host)


def test_empty_tensors_and_gaps(cuda_torch):
    assert rs.permute(cuda_torch.ones(0, 3, device="cuda"), (1, 0)).shape == (3, 0)
    cuda_torch.full((8,), 7.0, device="cuda")  # leaves dirty memory in the allocator
    assert (
        rs.convert(cuda_torch.ones(2, 1, 3, device="cuda"), "CHW", "ncnn.pack1").tolist() == [1, 1, 1, 0] * 2
    )


def test_pytorch_running_out_of_memory(cuda_torch):
    with pytest.raises(rs.OutOfMemoryError):
        rs.convert(cuda_torch.ones(2, 2, device="cuda"), "HW", rs.Format("HW", strides={"H": 1 << 44}))


def test_cupy_arrays(cupy):
    x, view = cupy.asarray(X), np.s_[:, ::-1, 1:, ::2]
    result = rs.convert(x[view], "NCHW", "NCHW4c", dtype="float16", mean=cupy.ones(7))
    assert type(result) is cupy.ndarray
    oracle.assert_same(result.get(), packed(X[view] - 1).astype("float16"))
    oracle.assert_same(rs.convert(x, "NCHW", "NCHW", device="cpu"), X)
    out = cupy.zeros_like(x)
    assert rs.convert(X, "NCHW", "NCHW", out=out) is out
    oracle.assert_same(out.get(), X)
    assert rs.permute(cupy.empty((0, 3)), (1, 0)).shape == (3, 0)


def test_cupy_takes_a_device_array_by_either_protocol(cupy):
    there = rs.convert(X, "NCHW", "NCHW4c", device="cuda")
    for array in (cupy.asarray(there), cupy.from_dlpack(there)):
        assert array.data.ptr == there.__cuda_array_interface__["data"][0]
        oracle.assert_same(array.get(), packed(X))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays(jax, dtype):
    there = rs.convert(jax.numpy.asarray(X % 8) + 1, "NCHW", "NCHW4c", dtype=dtype)
    back = rs.convert(there, "NCHW4c", "NCHW", sizes={"C": 7}, dtype="float32", device="cpu")
    again = rs.convert(back, "NCHW", "NCHW", device="cuda")
    assert [next(iter(each.devices())).platform for each in (there, back, again)] == ["gpu", "cpu", "gpu"]
    oracle.assert_same(np.asarray(there * 1), packed(X % 8 + 1).astype(oracle.numpy_dtype(dtype)))
    oracle.assert_same(np.asarray(again), X % 8 + 1)


def test_arrays_on_different_gpus(cuda_torch):
    if cuda_torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = cuda_torch.ones(1, 2, device="cuda:1")
    assert rs.permute(x, (1, 0)).device == x.device
    with pytest.raises(rs.DeviceError, match=r"cuda:1.*cuda:0"):
        rs.permute(x, (1, 0), out=cuda_torch.ones(2, 1, device="cuda:0"))
