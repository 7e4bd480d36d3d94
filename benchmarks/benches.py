"""For each device: moving arrays there and back, and its clocks."""

import numpy as np

from benchmarks.copies import host_copy
from benchmarks.devices import cuda_copy, opencl_copy, opencl_seconds, profiling_queue
from benchmarks.timing import aligned_empty, graph_replay, wall_clock


class _Cpu:
    device = "cpu"
    alignment = 64
    """Of what the device's allocators return, in bytes."""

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
        return host_copy(nbytes)

    def kernel(self, call):
        return wall_clock(call)

    def plan(self, plan, x, out):
        return self.kernel(lambda: plan(x, out=out))

    def whole_call(self, call):
        return wall_clock(call)

    def wait(self):
        pass


class _Cuda(_Cpu):
    device, alignment = "cuda", 512

    def __init__(self):
        import torch

        self._torch = torch

    def put(self, array):
        return self._torch.from_numpy(array).cuda()

    def on_host(self, array):
        return self._torch.from_numpy(array)

    def destination(self):
        return "cuda"

    def get(self, array):
        return array.cpu().numpy()

    def as_tensor(self, array):
        return array

    def copy_clock(self, nbytes):
        return cuda_copy(nbytes)

    def kernel(self, call):
        return graph_replay(call)

    def whole_call(self, call):
        return wall_clock(call, lambda _: self.wait())

    def wait(self):
        self._torch.cuda.synchronize()


class _OpenCl:
    device, alignment = "opencl", 512

    def put(self, array):
        import pyopencl.array

        return pyopencl.array.to_device(profiling_queue(), array)

    def on_host(self, array):
        return array

    def destination(self):
        return profiling_queue()

    def get(self, array):
        return array.get()

    def as_tensor(self, array):
        raise NotImplementedError("PyTorch has no OpenCL")

    def copy_clock(self, nbytes):
        return lambda: opencl_copy(profiling_queue(), nbytes)

    def plan(self, plan, x, out):
        return opencl_seconds(plan, x, out)

    def whole_call(self, call):
        return wall_clock(call, lambda _: self.wait())

    def wait(self):
        profiling_queue().finish()


BENCHES = {"cpu": _Cpu, "cuda": _Cuda, "opencl": _OpenCl}
