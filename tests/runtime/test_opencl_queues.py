"""Queues and events. A user event holds work back, so that order is tested without a clock."""

import contextlib
import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need, queue_in_a_new_context
from tests.support.tensors import as_texture, counting, packed, sizes_of

X = counting(2, 7, 5, 9)
_STUCK_AFTER_SECONDS = 30


@pytest.fixture
def cl(opencl):
    need("pyopencl.array", "opencl")
    return need("pyopencl", "opencl")


@contextlib.contextmanager
def written_late(cl, opencl):
    """An array of zeros, and on another queue a copy of X into it that starts only when the block ends."""
    context = opencl.queue.context
    x, gate = cl.array.to_device(opencl.queue, np.zeros_like(X)), cl.UserEvent(context)
    other, source = cl.CommandQueue(context), cl.array.to_device(opencl.queue, X)
    x.add_event(cl.enqueue_copy(other, x.data, source.data, wait_for=[gate]))
    other.flush()
    block_ended = threading.Event()

    def open_gate():
        # A call that blocks then fails its test, where it would hang.
        block_ended.wait(_STUCK_AFTER_SECONDS)
        gate.set_status(cl.command_execution_status.COMPLETE)

    keeper = threading.Thread(target=open_gate)
    keeper.start()
    try:
        yield x
    finally:
        block_ended.set()
        keeper.join()


def is_pending(cl, result):
    return any(
        event.command_execution_status > cl.command_execution_status.COMPLETE
        for event in rs.opencl.events(result)
    )


def test_a_call_waits_for_the_sources_events_without_blocking(cl, opencl):
    plan = rs.plan(opencl.put(X), "NCHW", "NCHW4c")
    with written_late(cl, opencl) as x:
        result = plan(x)
        assert is_pending(cl, result)
    oracle.assert_same(result.get(cl.CommandQueue(opencl.queue.context)), packed(X))


def test_a_call_waits_for_outs_events(cl, opencl):
    x = opencl.put(-X)
    plan = rs.plan(x, "NCHW", "NCHW")
    with written_late(cl, opencl) as out:
        plan(x, out=out)
        assert is_pending(cl, out)
    oracle.assert_same(out.get(), -X)


def test_an_image_carries_its_event_to_a_call_on_another_queue(cl, opencl):
    other, x = cl.CommandQueue(opencl.queue.context), opencl.put(X)
    pack = rs.plan(x, "NCHW", "mnn.image")
    unpack = rs.plan(pack(x), "mnn.image", "NCHW", sizes=sizes_of(X), stream=other)
    with written_late(cl, opencl) as late:
        image = pack(late)
        back = unpack(image)
        assert (is_pending(cl, image), is_pending(cl, back), back.queue) == (True, True, other)
    oracle.assert_same(back.get(), X)
    assert not is_pending(cl, rs.opencl.wait(image))
    oracle.assert_same(opencl.get(image).view("float32"), as_texture(X))


@pytest.mark.slow
def test_pooled_memory_is_held_until_the_work_on_it_is_done(cl, opencl):
    tools = need("pyopencl.tools", "opencl")
    x = cl.array.to_device(
        opencl.queue, -X, allocator=tools.MemoryPool(tools.ImmediateAllocator(opencl.queue))
    )
    plan, alive = rs.plan(x, "NCHW", "NCHW"), weakref.ref(x)
    with written_late(cl, opencl) as out:
        plan(x, out=out)
        del x
        gc.collect()
        assert alive() is not None
    oracle.assert_same(out.get(), -X)
    rs.opencl.wait(rs.convert(out, "NCHW", "mnn.image"))
    gc.collect()
    assert alive() is None


def test_an_out_of_order_queue(cl, opencl):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not opencl.queue.device.queue_properties & unordered:
        pytest.skip("this OpenCL device has no out-of-order queues")
    queue, fmt = (
        cl.CommandQueue(opencl.queue.context, properties=unordered),
        rs.Format("NCHW", align={"H": 64}),
    )
    x = rs.convert(X, "NCHW", "NCHW", device=queue)
    for _ in range(5):
        x = rs.convert(rs.convert(x, "NCHW", fmt), fmt, "NCHW", sizes=sizes_of(X))
    oracle.assert_same(rs.convert(x, "NCHW", "NCHW", device="cpu"), X)


def test_an_array_with_no_queue(opencl):
    oracle.assert_same(opencl.get(rs.convert(opencl.put(X).with_queue(None), "NCHW", "NCHW4c")), packed(X))


def test_another_context_is_refused(cl, opencl):
    stranger, x = queue_in_a_new_context(opencl.queue.device), opencl.put(X)
    with pytest.raises(rs.Error, match="another context"):
        rs.convert(x, "NCHW", "NCHW", stream=stranger)
    with pytest.raises(rs.Error, match="another context"):
        rs.convert(x, "NCHW", "NCHW", out=cl.array.to_device(stranger, X))
    with pytest.raises(rs.Error, match="another context"):
        rs.convert(x, "NCHW", "NCHW", device=stranger)


def test_the_helpers_refuse_what_is_not_opencl(opencl):
    assert rs.opencl.default_queue() == rs.opencl.default_queue("opencl:0") == opencl.queue
    with pytest.raises(rs.ArgumentError, match="not an OpenCL device"):
        rs.opencl.default_queue("cpu")
    with pytest.raises(rs.ArgumentTypeError, match="ndarray"):
        rs.opencl.wait(X)


def test_the_queue_of_an_event_is_flushed_before_another_waits_for_it(cl, opencl):
    """A driver may hold a command back until then. PoCL does not, so the events are stand-ins."""
    status = cl.command_execution_status
    held, running = (mock.Mock(command_execution_status=each) for each in (status.QUEUED, status.RUNNING))
    x = cl.array.Array(opencl.queue, 4, np.uint8, events=[held, running])
    assert rs.opencl.events(x) == [held, running]
    held.command_queue.flush.assert_called_once()
    running.command_queue.flush.assert_not_called()
