"""Streams and graphs. A gate holds a stream back, so that order is tested without a clock."""

import contextlib
import ctypes
import gc
import threading

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need
from tests.support.tensors import counting, packed

X = counting(2, 7, 5, 9)
_STUCK_AFTER_SECONDS = 30


@contextlib.contextmanager
def held_back(handle):
    """No work queued on the stream starts until the block ends. A block that waits for such work fails.

    Loading a kernel and allocating from the driver may wait for all streams, so do each once beforehand.
    """
    driver = need("cuda.bindings.driver", "cuda")
    status, address = driver.cuMemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP)
    assert not status
    gate = ctypes.c_uint32.from_address(int(address))
    gate.value = 0
    assert not driver.cuStreamWaitValue32(handle, int(address), 1, 0)[0]
    rescue = threading.Timer(_STUCK_AFTER_SECONDS, setattr, (gate, "value", 2))
    rescue.start()
    try:
        yield
        assert gate.value == 0, "the block waited for the stream"
    finally:
        rescue.cancel()
        gate.value = 1
        driver.cuStreamSynchronize(handle)
        driver.cuMemFreeHost(address)


@pytest.fixture(autouse=True)
def _no_garbage(cuda):
    """Freeing another test's memory in the middle of this one would wait for a stream, or spoil a capture."""
    gc.collect()


def pack(x, **options):
    return rs.convert(x, "NCHW", "NCHW4c", **options)


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_work_joins_a_pytorch_stream_and_the_call_does_not_wait(torch, how):
    stream, source = torch.cuda.Stream(), torch.from_numpy(X).cuda()
    x = torch.zeros_like(source)
    torch.cuda.synchronize()

    def convert():
        if how != "current":
            return pack(x, stream=stream if how == "object" else stream.cuda_stream)
        with torch.cuda.stream(stream):
            return pack(x)

    convert()
    torch.cuda.synchronize()
    with held_back(stream.cuda_stream):
        with torch.cuda.stream(stream):
            x.copy_(source)
        result = convert()
    assert result.tolist() == packed(X).tolist()


def test_a_lazy_negation_is_applied_on_the_given_stream(torch):
    stream, source = torch.cuda.Stream(), torch.from_numpy(X + 1j * X).cuda()
    z = torch.zeros_like(source)
    torch.cuda.synchronize()
    pack(z.conj().imag, stream=stream)
    torch.cuda.synchronize()
    with held_back(stream.cuda_stream):
        with torch.cuda.stream(stream):
            z.copy_(source)
        result = pack(z.conj().imag, stream=stream)
    assert result.tolist() == packed(-X).tolist()


def test_a_tensor_dropped_during_work_on_another_stream_is_not_reused(torch):
    stream, x = torch.cuda.Stream(), torch.from_numpy(X).cuda()
    torch.cuda.synchronize()
    pack(x, stream=stream)
    torch.cuda.synchronize()
    with held_back(stream.cuda_stream):
        result, address = pack(x, stream=stream), x.data_ptr()
        del x
        assert torch.empty(X.shape, device="cuda").data_ptr() != address
    assert result.tolist() == packed(X).tolist()


@pytest.mark.parametrize("how", ["current", "object"])
def test_work_joins_a_cupy_stream_and_the_call_does_not_wait(cupy, how):
    stream, source, x = cupy.cuda.Stream(non_blocking=True), cupy.asarray(X), cupy.zeros(X.shape, "float32")
    cupy.cuda.Device().synchronize()

    def convert():
        with stream if how == "current" else contextlib.nullcontext():
            return pack(x, stream=None if how == "current" else stream)

    warm = [convert(), convert()]
    cupy.cuda.Device().synchronize()
    del warm
    with held_back(stream.ptr):
        x.data.copy_from_device_async(source.data, source.nbytes, stream)
        result = convert()
    oracle.assert_same(result.get(), packed(X))


def test_a_device_array_carries_its_stream_to_later_work(torch, cuda):
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    x, there = cuda.put(X), rs.convert(np.zeros_like(X), "NCHW", "NCHW", device="cuda", stream=first)
    results = [torch.zeros(packed(X).shape, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    rs.convert(there, "NCHW", "NCHW")
    pack(there, out=results[0])
    torch.cuda.synchronize()
    assert there.__cuda_array_interface__["stream"] == first.cuda_stream
    with held_back(first.cuda_stream):
        rs.convert(x, "NCHW", "NCHW", out=there, stream=first)
        pack(there, out=results[0], stream=second)
        with torch.cuda.stream(third):
            tensor = torch.from_dlpack(there)
            pack(tensor, out=results[1])
    torch.cuda.synchronize()
    assert results[0].tolist() == results[1].tolist() == packed(X).tolist()


@pytest.mark.parametrize("channels", [3, 7])
def test_a_graph_replays_a_plan_that_is_gone(torch, channels):
    values, mean = counting(2, channels, 5, 9), counting(channels)
    x = torch.zeros(values.shape, device="cuda")
    plan, graph = rs.plan(x, "NCHW", "NCHW4c", mean=mean), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan(x)
    del plan
    gc.collect()
    for scale in (1, -3):
        x.copy_(torch.from_numpy(values * scale))
        graph.replay()
        assert result.tolist() == packed(values * scale - mean[:, None, None]).tolist()


def test_a_graph_is_captured_with_the_driver_alone(cuda):
    driver = need("cuda.bindings.driver", "cuda")
    x, out = cuda.put(X), cuda.put(np.zeros_like(packed(X)))
    plan = rs.plan(x, "NCHW", "NCHW4c", out=out)
    _, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    assert not driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)[
        0
    ]
    try:
        plan(x, out=out, stream=stream)
        with pytest.raises(rs.DeviceError, match="pass out"):
            plan(x, stream=stream)
    finally:
        status, graph = driver.cuStreamEndCapture(stream)
    assert not status
    assert not cuda.get(out).any()
    _, runnable = driver.cuGraphInstantiate(graph, 0)
    assert not driver.cuGraphLaunch(runnable, stream)[0]
    oracle.assert_same(cuda.get(out), packed(X))


def test_a_graph_cannot_capture_the_hosts_part(torch):
    x, graph = torch.from_numpy(X).cuda(), torch.cuda.CUDAGraph()
    out, plan = pack(x), rs.plan(X, "NCHW", "NCHW4c", out=pack(x))
    with torch.cuda.graph(graph):
        pack(x, out=out)
        with pytest.raises(rs.DeviceError, match="keep both arrays on the GPU"):
            plan(X, out=out)
    out.zero_()
    graph.replay()
    assert out.tolist() == packed(X).tolist()


class OnlyTheInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("how", ["interface", "dlpack"])
def test_a_lent_result_is_not_reused_while_another_stream_reads_it(torch, how):
    stream, x = torch.cuda.Stream(), np.ones(1 << 20, np.float32)
    copy = torch.zeros(len(x), device="cuda")
    for _ in range(2):
        result = rs.convert(x, "C", "C", device="cuda")
        result.synchronize()
        with torch.cuda.stream(stream):
            taken = (
                torch.as_tensor(OnlyTheInterface(result)) if how == "interface" else torch.from_dlpack(result)
            )
            torch.cuda._sleep(200_000_000)
            copy.copy_(taken)
        del result, taken
        assert stream.query(), "the memory was freed before its reader had finished"
    assert (copy == 1).all()


def test_dropping_a_lent_result_does_not_spoil_a_capture(torch):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = torch.from_dlpack(pack(X, device="cuda"))
    with torch.cuda.graph(graph):
        x += 1
        del taken
        x *= 3
    graph.replay()
    assert (x == 6).all()


def test_bfloat16_is_not_lent_as_integers(cuda):
    assert pack(X, device="cuda", dtype="bfloat16").__cuda_array_interface__["typestr"] == "<V2"
