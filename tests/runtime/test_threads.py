"""Threads, forks and the settings that limit them. A pool belongs to its process, so most tests start one.

Those import this module, which therefore stays clear of the oracle and its slow import of ml_dtypes.
"""

import faulthandler
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.processes import in_new_process, run_python

needs_affinity = pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity"
)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

_HUNG_AFTER_SECONDS = 120
NO_LIMITS = {"RESTRIDE_NUM_THREADS": None, "OMP_NUM_THREADS": None}


def convert_enough_for_many_threads():
    x = np.arange(1500 * 1100, dtype="int32").reshape(1500, 1100)
    np.testing.assert_array_equal(rs.permute(x, (1, 0)), x.T)


def workers():
    """Their ids, once each has started."""
    from restride._runtime.cpu.threads import shared_pool

    while not all(ids := shared_pool().thread_ids()):
        time.sleep(0.01)
    return ids


def print_threads_used(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    convert_enough_for_many_threads()
    print(1 + len(workers()))


@needs_affinity
@pytest.mark.parametrize(
    ("cores", "variables", "threads"),
    [
        (2, {}, 2),
        (1, {}, 1),
        (2, {"OMP_NUM_THREADS": "1"}, 1),
        (2, {"OMP_NUM_THREADS": "1,4"}, 1),
        (2, {"OMP_NUM_THREADS": "64"}, 2),
        (2, {"RESTRIDE_NUM_THREADS": "1"}, 1),
        (2, {"RESTRIDE_NUM_THREADS": "5", "OMP_NUM_THREADS": "1"}, 5),
    ],
    ids=str,
)
def test_how_many_threads_work(cores, variables, threads):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip(f"needs {cores} cores")
    assert in_new_process(print_threads_used, cores, env=NO_LIMITS | variables) == str(threads)


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_thread_count_is_named(monkeypatch, value):
    monkeypatch.setenv("RESTRIDE_NUM_THREADS", value)
    with pytest.raises(rs.ArgumentError, match="RESTRIDE_NUM_THREADS"):
        convert_enough_for_many_threads()


def narrow_affinity_later():
    convert_enough_for_many_threads()
    assert len(workers()) == 2
    one = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, one)
    convert_enough_for_many_threads()
    assert [os.sched_getaffinity(worker) for worker in workers()] == [one] * 2


@needs_affinity
def test_workers_follow_a_later_change_of_affinity():
    in_new_process(narrow_affinity_later, env={"RESTRIDE_NUM_THREADS": "3"})


def test_many_threads_share_plans_and_kernels(backend, monkeypatch):
    monkeypatch.setenv("RESTRIDE_NUM_THREADS", "3")
    x = np.arange(300 * 500, dtype="float32").reshape(300, 500)
    plan = rs.plan(backend.put(x), "HW", "WH")

    def convert(number):
        back = rs.convert(plan(backend.put(x + number)), "WH", "HW", device="cpu")
        again = rs.convert(back, "HW", "WH", device=backend.device)
        np.testing.assert_array_equal(backend.get(again), x.T + number)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(convert, range(48)))


def watch_a_conversion_from_python():
    """With no switch interval, this thread can see a half-written result only if the other lets go of the GIL."""
    x, out = np.ones((4096, 4096), "float32"), np.zeros((4096, 4096), "float32")
    plan = rs.plan(x, "HW", "WH", out=out)
    sys.setswitchinterval(1000)
    for _ in range(50):
        out[:] = 0
        converting = threading.Thread(target=plan, args=[x], kwargs={"out": out})
        converting.start()
        while converting.is_alive():
            if out.item(0) != out.item(-1):
                return converting.join()
            converting.join(0.0005)
    raise AssertionError("the result was never seen half written")


def test_the_gil_is_released():
    in_new_process(watch_a_conversion_from_python, env={"RESTRIDE_NUM_THREADS": "1"})


def in_forked_child(function):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    faulthandler.dump_traceback_later(_HUNG_AFTER_SECONDS, exit=True)
    try:
        function()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def fork_amid_conversions():
    done = threading.Event()

    def keep_busy():
        for dtype in itertools.cycle(["float16", "float64", "int8", "uint8", "int16", "int32", "int64"]):
            if done.is_set():
                return
            rs.convert(np.zeros((700, 700), "float32"), "HW", "WH", dtype=dtype)

    def child():
        convert_enough_for_many_threads()
        assert rs.convert(np.int16([300]), "C", "C3c", dtype="uint8").tolist() == [[255, 0, 0]]
        assert len(workers()) == 2

    convert_enough_for_many_threads()
    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(keep_busy)
        try:
            for _ in range(5):
                in_forked_child(child)
        finally:
            done.set()
        busy.result()


@needs_fork
def test_a_child_forked_at_any_moment_converts_and_compiles():
    in_new_process(fork_amid_conversions, env={"RESTRIDE_NUM_THREADS": "3"})


def fork_after_starting(device):
    x = np.arange(16, dtype="float32").reshape(4, 4)
    there, plan = rs.permute(x, (1, 0), device=device), rs.plan(x, "HW", "WH", device=device)

    def child():
        for call in (
            lambda: rs.permute(x, (1, 0), device=device),
            lambda: rs.convert(x, "HW", "HW8w", device=device),
            lambda: rs.permute(there, (1, 0), device="cpu"),
            lambda: plan(x),
        ):
            with pytest.raises(rs.DeviceError, match="fork"):
                call()
        assert "fork" in next(info.problem for info in rs.devices() if info.name.startswith(device))
        convert_enough_for_many_threads()

    in_forked_child(child)
    np.testing.assert_array_equal(rs.permute(there, (1, 0), device="cpu"), x)


@needs_fork
def test_a_child_gets_an_error_for_a_driver_that_its_parent_started(gpu):
    in_new_process(fork_after_starting, gpu.name)


def fork_amid_the_first_call():
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(convert_enough_for_many_threads)
        while "restride._base.dtypes" not in sys.modules:
            time.sleep(0.001)
        while not first.done():
            in_forked_child(convert_enough_for_many_threads)
            time.sleep(0.02)
        first.result()


@needs_fork
def test_a_child_forked_while_another_thread_imports_the_engine():
    in_new_process(fork_amid_the_first_call)


def end_amid_conversions():
    x = np.ones((3001, 3001), "uint8")
    out = rs.convert(x, "HW", "WH")

    def keep_converting():
        while True:
            rs.convert(x, "HW", "WH", out=out)

    for _ in range(4):
        threading.Thread(target=keep_converting, daemon=True).start()
    time.sleep(0.2)


def test_the_process_ends_cleanly_while_daemon_threads_convert():
    in_new_process(end_amid_conversions)


def test_gevent_cannot_make_coroutines_of_the_workers():
    need("gevent")
    patch = "from gevent import monkey; monkey.patch_all()"
    code = f"{patch}; from {__name__} import *; convert_enough_for_many_threads(); print(len(workers()))"
    assert run_python(code, env={"RESTRIDE_NUM_THREADS": "3"}) == "2"


def interrupt(function, within, count):
    """Raise Ctrl-C before some line of the functions whose names start so. Says whether it came to that."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_qualname.startswith(within) else None)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def interrupt_llvmlite():
    x = np.ones(3, "float32")
    rs.convert(x, "C", "C")
    for count, (first, second) in enumerate([("int8", "int16"), ("uint8", "uint16"), ("int32", "int64")]):
        assert interrupt(lambda dtype=first: rs.convert(x, "C", "C", dtype=dtype), "_LLVMLock", count)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(rs.convert, x, "C", "C", dtype=second).result().tolist() == [1, 1, 1]


def test_other_threads_compile_after_ctrl_c_in_the_compiler(tmp_path):
    in_new_process(interrupt_llvmlite, env={"RESTRIDE_CACHE_DIR": str(tmp_path)})


def interrupt_starting_workers():
    for count in itertools.count():
        os.environ["RESTRIDE_NUM_THREADS"] = str(count + 2)
        if not interrupt(
            convert_enough_for_many_threads, ("Pool._start_worker", "Pool._ready_workers"), count
        ):
            break
        convert_enough_for_many_threads()
    assert len(set(workers())) == count + 1 > 10
    time.sleep(0.3)
    busy = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - busy < 0.1


def test_an_idle_process_is_idle_after_ctrl_c_while_workers_start():
    in_new_process(interrupt_starting_workers)
