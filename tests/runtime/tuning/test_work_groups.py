"""`restride.opencl.tune_work_group`. Kernels really run, but on a made-up clock."""

import math

import numpy as np
import pytest

import restride as rs
from restride._runtime import tuned
from restride._runtime.opencl.queue import OpenClQueue
from restride._runtime.tuning import search
from restride.opencl import tune_work_group
from tests.support.internals import narrowed

MARK = "kernel {} void mark(global int *out) {{ if (get_global_id(0) < 64) out[get_global_id(0)] = 7; }}"


@pytest.fixture
def launches(monkeypatch):
    """Each launch's global and local size. Larger groups seem faster, and the driver's choice slowest."""
    seen, run, seconds = [], OpenClQueue.run, OpenClQueue.seconds

    def recorded(queue, kernel, size, local):
        seen.append((size, local))
        return run(queue, kernel, size, local)

    def made_up(queue, launch):
        assert seconds(queue, launch) >= 0
        return 1 / math.prod(seen[-1][1] or [0.5])

    monkeypatch.setattr(OpenClQueue, "run", recorded)
    monkeypatch.setattr(OpenClQueue, "seconds", made_up)
    monkeypatch.setitem(search.EFFORTS, "fast", search.Effort(2, 600))
    return seen


def marking(backend, attribute=""):
    """A kernel with its argument set, and that array."""
    import pyopencl as cl

    out = backend.put(np.zeros(64, np.int32))
    kernel = cl.Kernel(cl.Program(backend.queue.context, MARK.format(attribute)).build(), "mark")
    kernel.set_args(out.base_data)
    return kernel, out


@pytest.mark.parametrize("size", [(96,), (24, 6), (8, 6, 2)])
def test_finds_the_fastest_size_that_divides_and_then_runs_nothing(opencl, launches, size):
    kernel, out = marking(opencl)
    best = tune_work_group(opencl.queue, kernel, size, level="fast")
    assert {whole for whole, _ in launches} == {size}
    assert launches[0][1] is None
    assert (
        best.seconds
        == 1 / math.prod(best.local_size)
        == min(1 / math.prod(each) for _, each in launches if each)
    )
    assert opencl.get(out)[0] == 7

    launches.clear()
    assert tune_work_group(opencl.queue, kernel, size, level="fast") == best
    assert tune_work_group(opencl.queue, kernel, size, level="none") == best
    assert not launches


def test_a_near_size_is_served_but_not_a_far_one_nor_another_key(opencl, launches):
    kernel, _out = marking(opencl)
    best = tune_work_group(opencl.queue, kernel, 96, level="fast")
    assert tune_work_group(opencl.queue, kernel, 192, level="none") == best
    assert tune_work_group(opencl.queue, kernel, 960, level="none").local_size is None
    assert tune_work_group(opencl.queue, kernel, 96, level="none", key="other").local_size is None


def test_rounds_up_only_for_a_kernel_that_guards_its_edges(opencl, launches):
    kernel, _out = marking(opencl)
    with pytest.raises(rs.DeviceError, match="none fits the global size"):
        tune_work_group(opencl.queue, kernel, 90, candidates=[[48]])
    assert tune_work_group(opencl.queue, kernel, 90, candidates=[[48]], guards_edges=True) == ((48,), 1 / 48)
    assert set(launches) == {((96,), (48,))}


def test_respects_a_required_size(opencl, launches):
    kernel, _out = marking(opencl, "__attribute__((reqd_work_group_size(8, 1, 1)))")
    assert tune_work_group(opencl.queue, kernel, 96).local_size == (8,)


def test_a_stored_work_group_that_is_too_large_is_ignored(opencl, launches):
    with narrowed(opencl, max_threads=288) as small:
        kernel, _out = marking(small)
        tune_work_group(small.queue, kernel, 1024, level="none")
        [found] = tuned.stored()
        tuned.keep(found._replace(level="heavy", options={"x": 512}))
        assert tune_work_group(small.queue, kernel, 1024, level="fast").local_size[0] <= 288
    assert all(local is None or local[0] <= 288 for _, local in launches)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"global_size": (1, 2, 3, 4)}, "one to three"),
        ({"global_size": 0}, "global_size"),
        ({"candidates": [(2, 2)]}, "must have 1 dimensions"),
        ({"candidates": []}, "is empty"),
        ({"candidates": 64}, "list of local sizes"),
        ({"level": "best"}, "choose from"),
        ({"kernel": "mark"}, "needs a pyopencl"),
    ],
)
def test_refuses_bad_arguments(opencl, arguments, complaint):
    kernel, _out = marking(opencl)
    with pytest.raises(rs.Error, match=complaint):
        tune_work_group(**{"queue": opencl.queue, "kernel": kernel, "global_size": 64} | arguments)
