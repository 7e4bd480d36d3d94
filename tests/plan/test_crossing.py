"""Converting on the way between the host and a device."""

import ctypes
import re

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, Placed, need
from tests.support.internals import across_a_bus, narrowed, small_chunks, staged_chunks
from tests.support.tensors import as_texture, counting, packed, poisoned, sizes_of


@pytest.fixture
def device(gpu):
    with across_a_bus(gpu) as apart:
        yield apart


@pytest.fixture
def pinned(device):
    """Makes page-locked copies of arrays, as the device's own driver allocates them."""
    addresses = []

    def on_opencl(array):
        cl = need("pyopencl", "opencl")
        buffer = cl.Buffer(
            device.queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, array.nbytes
        )
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(device.queue, buffer, flags, 0, array.shape, array.dtype)[0]

    def on_cuda(array):
        device.put(counting(1))  # makes the context current
        status, address = need("cuda.bindings.driver", "cuda").cuMemHostAlloc(array.nbytes, 0)
        assert not status
        addresses.append(address)
        return np.ndarray(array.shape, array.dtype, (ctypes.c_char * array.nbytes).from_address(int(address)))

    def copy(array):
        memory = (on_cuda if device.name == "cuda" else on_opencl)(array)
        memory[...] = array
        return memory

    yield copy
    for address in addresses:
        need("cuda.bindings.driver", "cuda").cuMemFreeHost(address)


def crossing_of(plan):
    """The bytes that cross, and in how many chunks."""
    found = re.search(r"([\d,]+) bytes (?:to|from) \S+ in (\d+) chunks", plan.explain())
    return int(found[1].replace(",", "")), int(found[2])


def nhwc8c(x):
    return packed(x, 8).transpose(0, 2, 3, 1, 4)


@pytest.mark.parametrize(("host", "there"), [("float32", "float16"), ("uint8", "float16")])
def test_the_side_with_fewer_bytes_crosses(device, host, there):
    x = counting(3, 13, 10, 11, dtype=host)
    expected = nhwc8c(x).astype(there)
    upload = rs.plan(x, "NCHW", "NHWC8c", dtype=there, device=device.device)
    result = upload(x)
    download = rs.plan(result, "NHWC8c", "NCHW", sizes={"C": 13}, dtype=host, device="cpu")
    oracle.assert_same(download(result), x)
    oracle.assert_same(device.get(result), expected)
    assert crossing_of(upload)[0] == crossing_of(download)[0] == min(x.nbytes, expected.nbytes)


def test_a_tensor_larger_than_the_ring_and_a_source_reused_at_once(device):
    x = counting(5, 30, 400, 400)
    source = x.copy()
    upload = rs.plan(source, "NCHW", "NHWC8c", dtype="float16", device=device.device)
    result = upload(source)
    source[:] = 0
    assert crossing_of(upload)[1] > 4
    assert np.array_equal(device.get(result), nhwc8c(x.astype("float16")))
    assert np.array_equal(rs.convert(result, "NHWC8c", "NCHW", out=source), x)


def test_pinned_memory_is_not_staged_and_may_be_reused_at_once(device, pinned):
    x = counting(4, 8, 200, 200, dtype="float16")
    memory = pinned(x)
    with staged_chunks() as staged:
        result = rs.convert(memory, "NCHW", "NCHW4c", dtype="float32", device=device.device)
        memory[:] = 0
        rs.convert(result, "NCHW4c", "NCHW", out=memory)
        assert np.array_equal(memory, x)
        assert not staged
        rs.convert(x, "NCHW", "NCHW4c", out=result)
        assert staged
    assert np.array_equal(device.get(result), packed(x))


def test_a_pinned_array_with_gaps_keeps_them(device, pinned):
    x, memory = counting(6, 50), pinned(poisoned(6, 100))
    rs.convert(device.put(x), "HW", "HW", out=memory[:, ::2])
    oracle.assert_same(memory[:, ::2], x)
    assert (memory[:, 1::2].copy().view("uint8") == POISON).all()


def test_memory_shared_with_the_host_is_mapped_and_not_staged(opencl):
    x = counting(2, 7, 5, 9)
    with narrowed(opencl, shares_host_memory=True) as device, staged_chunks() as staged:
        result = rs.convert(x, "NCHW", "NCHW4c", device=device.queue)
        oracle.assert_same(rs.convert(result, "NCHW4c", "NCHW", sizes={"C": 7}, device="cpu"), x)
    oracle.assert_same(result.get(), packed(x))
    assert not staged


def test_gaps_on_the_device_are_left_alone(device):
    fmt, x = rs.Format("HW", "uint8", strides={"H": 5}), counting(2, 3, dtype="uint8")
    assert device.get(rs.convert(x, "HW", fmt, device=device.device)).tolist() == [
        1,
        2,
        3,
        0,
        0,
        4,
        5,
        6,
        0,
        0,
    ]
    out = Placed(device, poisoned(10, dtype="uint8"))
    rs.convert(x, "HW", fmt, out=out.array)
    assert out.read().tolist() == [1, 2, 3, POISON, POISON, 4, 5, 6, POISON, POISON]


def test_a_broadcast_source_crosses_once(device):
    x = np.broadcast_to(counting(1, 40), (300, 40))
    plan = rs.plan(x, "HW", "HW", device=device.device)
    oracle.assert_same(device.get(plan(x)), x)
    assert crossing_of(plan)[0] == 160


def test_a_mean_on_the_device_serves_a_host_source_in_chunks(device):
    x, mean = counting(22, 6, 8), counting(22)
    with small_chunks(256):
        plan = rs.plan(x, "CHW", "HWC", dtype="float16", mean=device.put(mean), device=device.device)
    assert crossing_of(plan)[1] > 4
    oracle.assert_same(device.get(plan(x)), oracle.convert_values(x.transpose(1, 2, 0), "float16", mean=mean))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_image_in_chunks(opencl, dtype):
    x = counting(1, 7, 11, 18)
    with across_a_bus(opencl) as device, small_chunks(256):
        upload = rs.plan(x, "NCHW", "mnn.image", dtype=dtype, device=device.queue)
        image = upload(x)
        download = rs.plan(image, "mnn.image", "NCHW", sizes=sizes_of(x), dtype="float32", device="cpu")
        oracle.assert_same(download(image), x)
    oracle.assert_same(device.get(image).view(dtype), as_texture(x).astype(dtype))
    assert min(crossing_of(upload)[1], crossing_of(download)[1]) >= 4


@pytest.mark.parametrize(("src", "dst"), [("NHW", "NWH"), ("NHW4h", "NHW"), ("NHW", "WNH8w")])
def test_a_large_tensor_comes_back_in_the_hosts_order(device, src, dst):
    """With equal extents, so that the shapes alone do not tell the two orders apart."""
    x = counting(12, 12, 12)
    stored = device.put(rs.convert(x, "NHW", src, dtype="float16"))
    with small_chunks(256):
        plan = rs.plan(stored, src, dst, sizes={"H": 12}, dtype="float32", device="cpu")
    assert crossing_of(plan)[1] > 4
    oracle.assert_same(plan(stored), rs.convert(x, "NHW", dst))


@pytest.mark.parametrize("src", ["NCHW", "NCHW2n"])
def test_a_large_tensor_may_lose_an_axis_of_one_on_its_way_back(device, src):
    x = counting(1, 12, 12, 12)
    stored = device.put(rs.convert(x, "NCHW", src, dtype="float16"))
    with small_chunks(256):
        plan = rs.plan(stored, src, "HWC", sizes={"N": 1}, dtype="float64", device="cpu")
    assert "converted on the CPU" in plan.explain()
    oracle.assert_same(plan(stored), x[0].transpose(1, 2, 0).astype("float64"))


def test_between_cuda_and_opencl_is_refused(cuda, opencl):
    for source, target in ((cuda, opencl), (opencl, cuda)):
        x = source.put(counting(2, 3))
        with pytest.raises(rs.DeviceError, match='device="cpu" first'):
            rs.convert(x, "HW", "WH", device=target.name)
        with pytest.raises(rs.DeviceError, match='device="cpu" first'):
            rs.convert(x, "HW", "WH", out=target.put(poisoned(3, 2)))
