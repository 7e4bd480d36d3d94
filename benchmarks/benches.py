"""For each device: moving arrays there and back, and its clocks."""

import numpy as np

from benchmarks.devices import cpu_threads, cuda_copy, opencl_copy, opencl_seconds, profiling_queue
from benchmarks.timing import aligned_empty, graph_replay, host_copy, wall_clock


class _Cpu:
    def put(self, array):
        placed = aligned_empty(array.shape, array.dtype)
        placed[...] = array
        return placed

    def get(self, array):
        return np.asarray(array)

    def as_tensor(self, array):
        import torch

        return torch.from_numpy(array)

    def copy_clock(self, nbytes):
        return host_copy(nbytes, cpu_threads())

    def kernel(self, call):
        return wall_clock(call)

    def plan(self, plan, x, out):
        return self.kernel(lambda: plan(x, out=out))

    def whole_call(self, call):
        return wall_clock(call)


class _Cuda(_Cpu):
    def __init__(self):
        import torch

        self._torch = torch

    def put(self, array):
        return self._torch.from_numpy(array).cuda()

    def get(self, array):
        return array.cpu().numpy()

    def as_tensor(self, array):
        return array

    def copy_clock(self, nbytes):
        return cuda_copy(nbytes)

    def kernel(self, call):
        return graph_replay(call)

    def whole_call(self, call):
        return wall_clock(call, lambda _: self._torch.cuda.synchronize())


class _OpenCl:
    def put(self, array):
        import pyopencl.array

        return pyopencl.array.to_device(profiling_queue(), array)

    def get(self, array):
        return array.get()

    def as_tensor(self, array):
        raise NotImplementedError("PyTorch has no OpenCL")

    def copy_clock(self, nbytes):
        return lambda: opencl_copy(profiling_queue(), nbytes)

    def plan(self, plan, x, out):
        return opencl_seconds(plan, x, out)

    def whole_call(self, call):
        return wall_clock(call, lambda _: profiling_queue().finish())


BENCHES = {"cpu": _Cpu, "cuda": _Cuda, "opencl": _OpenCl}
