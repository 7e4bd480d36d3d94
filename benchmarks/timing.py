"""Clocks. Each gives the seconds that one call takes."""

import statistics
import time
from functools import partial

import numpy as np

_ROUNDS = 7
_SHORTEST_ROUND = 0.005
_LONGEST_TOTAL = 1.5
_FAR_BEHIND = 3


def wall_clock(call, finish=lambda result: None, rounds=_ROUNDS):
    """The median of several rounds, each long enough for the clock. `finish` waits for queued work."""

    # As in a user's loop, each result lasts until the next one is there, also from round to round.
    result = None

    def seconds(count):
        nonlocal result
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        finish(result)
        return (time.perf_counter() - start) / count

    seconds(1)
    once = seconds(1)
    count, rounds = int(_SHORTEST_ROUND / once) + 1, max(1, min(rounds, int(_LONGEST_TOTAL / once)))
    return statistics.median(seconds(count) for _ in range(rounds))


def turn_about(calls):
    """The seconds of several short calls."""
    return in_turns({name: partial(wall_clock, call) for name, call in calls.items()}, _ROUNDS)


def in_turns(clocks, turns=3):
    """The clocks take turns, so that all meet the same disturbances. Each keeps its median ratio to restride.

    One that takes several times as long as restride is read only once.
    """
    first = {name: clock() for name, clock in clocks.items()}
    close = [name for name in clocks if first[name] < _FAR_BEHIND * first["restride"]]
    readings = [first, *({name: clocks[name]() for name in close} for _ in range(turns - 1))]
    ours = statistics.median(each["restride"] for each in readings)
    return {
        name: ours * statistics.median(each[name] / each["restride"] for each in readings if name in each)
        for name in clocks
    }


def median_turn(clocks, turns=5):
    """The readings of two clocks in the turn that has the median ratio. They swap places from turn to turn."""
    first, second = clocks
    orders = ((second, first) if turn % 2 else (first, second) for turn in range(turns))
    readings = [{name: clocks[name]() for name in order} for order in orders]
    median = sorted(readings, key=lambda seconds: seconds[first] / seconds[second])[turns // 2]
    return {name: median[name] for name in clocks}


def graph_replay(call, repeats=10):
    """On CUDA, with no Python between the kernels."""
    import torch

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    times = []
    for _ in range(_ROUNDS):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3 / repeats)
    return statistics.median(times)


def opencl_events(queue, call, repeats=4):
    """On a queue that profiles, with no Python between the commands. `call` returns its event."""
    import pyopencl as cl

    times = []
    for _ in range(_ROUNDS):
        gate = cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, wait_for=[gate])
        events = [call() for _ in range(repeats)]
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
        times += [(event.profile.end - event.profile.start) / 1e9 for event in events[1:]]
    return statistics.median(times)


def aligned_empty(shape, dtype):
    memory = np.empty(int(np.prod(shape)) * np.dtype(dtype).itemsize + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: len(memory) - 64].view(dtype).reshape(shape)
