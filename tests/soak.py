"""Many calls over many shapes, from several threads, with forks and interrupts in between. Memory must stay flat.

python -m tests.soak cpu 2000    # 100,000 calls; also cuda and opencl
"""

import contextlib
import gc
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.random import default_rng  # now, since NumPy would import it in one thread while another forks

import restride as rs

CALLS_PER_SHAPE, THREADS, ROUNDS = 50, 4, 4
_MIB = 1 << 20


def convert_one_shape(device, seed, calls=CALLS_PER_SHAPE):
    draw = random.Random(seed)
    shape = (draw.randint(1, 3), draw.choice([3, 8, 19]), draw.randint(8, 48), draw.randint(8, 48))
    x = default_rng(seed).standard_normal(shape, np.float32)
    there = rs.permute(x, range(4), device=device)
    for _ in range(calls):
        result = rs.convert(there, "NCHW", "NHWC", dtype="float16")
    assert np.array_equal(rs.permute(result, range(4), device="cpu"), x.transpose(0, 2, 3, 1).astype("f2"))


def in_a_forked_child(seed):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            convert_one_shape("cpu", seed, calls=1)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def interrupted(device, seed):
    """Ctrl-C at some moment of planning or converting, after which the same call must work."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, random.Random(seed).uniform(1e-4, 0.05))
        convert_one_shape(device, seed)
        time.sleep(1)
    convert_one_shape(device, seed, calls=1)


def memory(device):
    """The MiB that the process has on the host, and on CUDA in its pool."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // _MIB
    if device != "cuda":
        return host, 0
    from restride._runtime.cuda.device import cuda_device

    gpu = cuda_device(0)
    reserved = gpu.cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    return host, int(gpu.cu.cuMemPoolGetAttribute(gpu.pool, reserved)[1]) // _MIB


def soak(device, shapes):
    """The memory after each round."""
    levels, per_round = [], shapes // ROUNDS
    with ThreadPoolExecutor(THREADS) as threads:
        for first in range(0, shapes, per_round):
            work = [
                threads.submit(convert_one_shape, device, seed) for seed in range(first, first + per_round)
            ]
            for seed in range(first, first + per_round, 25):
                in_a_forked_child(shapes + seed)
                interrupted(device, 2 * shapes + seed)
            for each in work:
                each.result()
            levels.append(memory(device))
    return levels


if __name__ == "__main__":
    levels = soak(sys.argv[1], int(sys.argv[2]))
    print("MiB on the host and on the device, after each round:", *levels)
    # The caches fill during the first half.
    assert all(last - middle < 32 for middle, last in zip(levels[1], levels[-1], strict=True)), "memory grows"
