"""Putting NumPy arrays, strides and all, on each back end, and getting them back."""

import contextlib
import ctypes
import functools
import importlib
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

import restride as rs

POISON = 0xA5

_PROBE = """
import numpy, restride as rs
x = rs.permute(numpy.zeros(4, "uint8"), [0], device="{0}")
rs.permute(rs.permute(x, [0]), [0], device="cpu")
"""


class Placed:
    """An array on a back end, within memory that ends where the array does."""

    def __init__(self, backend, template, *, lead=0, at_end=True):
        reaches = [
            (extent - 1) * stride for extent, stride in zip(template.shape, template.strides, strict=True)
        ]
        self._backend, self._template = backend, template
        self._offset = lead - sum(min(reach, 0) for reach in reaches) if template.size else 0
        nbytes = lead + sum(map(abs, reaches)) + template.itemsize if template.size else 0
        contents = np.full(nbytes, POISON, np.uint8)
        self._view(contents)[...] = template
        self._memory = backend.allocate(contents, at_end)
        self.array = backend.view(self._memory, self._offset, template)

    def _view(self, contents):
        template = self._template
        if not template.size:
            return np.empty_like(template)
        return np.ndarray(template.shape, template.dtype, contents, self._offset, template.strides)

    def read(self):
        """The array's elements, having checked that nothing between them was written."""
        contents = self._backend.read_memory(self._memory, self.array)
        elements = self._view(contents).copy()
        self._view(contents).view(f"V{elements.itemsize}")[...] = bytes([POISON]) * elements.itemsize
        assert (contents == POISON).all(), "bytes outside the array were written"
        return elements


class Backend:
    compiles_slowly = False
    """If so, tests that would build hundreds of kernels take a sample of them."""

    def __init__(self, name):
        self.name = self.device = name

    def put(self, array):
        return Placed(self, array).array

    def convert(self, x, src, dst, **options):
        """NumPy in and out, converted here by a new plan. An image comes back as its bytes."""
        placed = self.put(x)
        return self.get(rs.plan(placed, src, dst, **options)(placed))


def _forbid(address, nbytes):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, nbytes, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, nbytes, 0) == 0


class Cpu(Backend):
    def allocate(self, contents, at_end):
        """Between two pages that fault when touched."""
        page = mmap.PAGESIZE
        size = -(-len(contents) // page) * page
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for guard in (0, page + size):
            _forbid(ctypes.c_void_p(pages.ctypes.data + guard), ctypes.c_size_t(page))
        start = page + (size - len(contents) if at_end else 0)
        memory = pages[start : start + len(contents)]
        memory[:] = contents
        return memory

    def view(self, memory, offset, like):
        return (
            np.ndarray(like.shape, like.dtype, memory, offset, like.strides)
            if like.size
            else np.empty_like(like)
        )

    def untouched(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def read_memory(self, memory, array):
        return memory.copy()

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array


class OpenCl(Backend):
    def __init__(self, name, queue=None):
        super().__init__(name)
        self.queue, self.device = queue or rs.opencl.default_queue(name), queue or name
        self.compiles_slowly = not self.queue.device.platform.name.startswith(("NVIDIA", "Oclgrind"))

    def allocate(self, contents, at_end):
        import pyopencl.array

        return pyopencl.array.to_device(self.queue, contents)

    def view(self, memory, offset, like):
        import pyopencl.array

        return pyopencl.array.Array(
            self.queue, like.shape, like.dtype, data=memory.base_data, offset=offset, strides=like.strides
        )

    def untouched(self, nbytes):
        import pyopencl.array

        return pyopencl.array.empty(self.queue, nbytes, np.uint8)

    def image(self, texels, channel_type=None):
        """An RGBA image as another engine would make it. Texels of more than four elements are raw int32."""
        import pyopencl as cl

        texels = texels.copy().view(texels.dtype if texels.shape[2] == 4 else "int32")
        bits = 8 * texels.itemsize
        name = {
            "f": "FLOAT" if bits == 32 else "HALF_FLOAT",
            "i": f"SIGNED_INT{bits}",
            "u": f"UNSIGNED_INT{bits}",
        }
        fmt = cl.ImageFormat(
            cl.channel_order.RGBA, getattr(cl.channel_type, channel_type or name[texels.dtype.kind])
        )
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.create_image(self.queue.context, flags, fmt, texels.shape[1::-1], hostbuf=texels)

    def read_memory(self, memory, array):
        array.finish()
        return memory.get()

    def get(self, array):
        import pyopencl as cl

        if not isinstance(array, cl.Image):
            raw = np.empty(array.nbytes, np.uint8)
            if array.size:
                cl.enqueue_copy(
                    self.queue, raw, array.base_data, src_offset=array.offset, wait_for=array.events
                )
            return raw.view(array.dtype).reshape(array.shape)
        texels = np.empty((array.height, array.width, array.element_size), np.uint8)
        cl.enqueue_copy(
            self.queue, texels, array, origin=(0, 0), region=array.shape, wait_for=rs.opencl.events(array)
        )
        return texels


_CONTEXTS = []
"""Intel's runtime does not keep a context alive for its queues."""


def queue_in_a_new_context(device):
    import pyopencl as cl

    _CONTEXTS.append(cl.Context([device]))
    return cl.CommandQueue(_CONTEXTS[-1])


class CudaMemory:
    def __init__(self, contents):
        from cuda.bindings import driver

        self._driver, self.nbytes = driver, len(contents)
        _enter_context(driver)
        self.address = int(_ok(driver.cuMemAlloc(max(self.nbytes, 1))))
        _ok(driver.cuMemcpyHtoD(self.address, contents.ctypes.data, self.nbytes))
        _ok(driver.cuCtxSynchronize())

    def __del__(self):
        self._driver.cuMemFree(self.address)


def _enter_context(driver):
    _ok(driver.cuInit(0))
    _ok(driver.cuCtxSetCurrent(_ok(driver.cuDevicePrimaryCtxRetain(_ok(driver.cuDeviceGet(0))))))


def _ok(outcome):
    assert not outcome[0], outcome
    return outcome[-1]


def _download(address, nbytes):
    from cuda.bindings import driver

    contents = np.empty(nbytes, np.uint8)
    _enter_context(driver)
    _ok(driver.cuCtxSynchronize())
    if nbytes:
        _ok(driver.cuMemcpyDtoH(contents.ctypes.data, address, nbytes))
    return contents


class Cuda(Backend):
    def allocate(self, contents, at_end):
        return CudaMemory(contents)

    def view(self, memory, offset, like):
        from restride._base.dtypes import as_dtype
        from restride._describe.placement import ArraySpec
        from restride._runtime.cuda.device import cuda_device

        spec = ArraySpec(like.shape, like.strides, as_dtype(like.dtype), not like.dtype.isnative)
        return rs.DeviceArray(spec, memory.address + offset, cuda_device(0), 1, memory)

    def untouched(self, nbytes):
        fmt = rs.Format("C", strides={"C": nbytes})
        return rs.convert(self.put(np.zeros(1, np.uint8)), "C", fmt)

    def read_memory(self, memory, array):
        return _download(memory.address, memory.nbytes)

    def get(self, array):
        array.synchronize()
        return (
            _download(array.__cuda_array_interface__["data"][0], array.nbytes)
            .view(array.dtype)
            .reshape(array.shape)
        )


@functools.cache
def _problem(name):
    if name == "cpu":
        return None
    infos = [info for info in rs.devices() if info.name.startswith(name)]
    if not any(info.available for info in infos):
        return infos[0].problem
    # PoCL needs the system's linker, and takes the process down if there is none.
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE.format(name)], capture_output=True, text=True, check=False
    )
    return f"one launch on {name} failed: {probe.stderr[-300:]}" if probe.returncode else None


def unavailable(what, reason):
    """Skip, unless RESTRIDE_TEST_REQUIRE names what is missing.

    It is a list, with commas, of: cuda, opencl, nvrtc, oclgrind, peers, cuda-peers, oracles, gptqmodel; and for
    exports, the compilers cc, cross, clang, wasm and nvcc, opencl-headers, and engine for CMake and XNNPACK.
    """
    if what in os.environ.get("RESTRIDE_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{what} is required here, but: {reason}")
    pytest.skip(f"{what}: {reason}")


def need(module, what="peers"):
    """Import an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(what, str(error))


_REFUSALS = {
    "no float64": "has no float64",
    "no subnormals": "flushes float32 subnormals",
    "no exact division": "cannot divide exactly",
    "no SVM": "no shared virtual memory",
}


def lack_behind(error):
    """What the OpenCL device says it lacks, if that is why a call was refused. Such a refusal is no failure."""
    lack = next((lack for lack, words in _REFUSALS.items() if words in str(error)), None)
    if isinstance(error, rs.DeviceError) and lack:
        info = next(info for info in rs.devices() if info.name.startswith("opencl") and info.available)
        return lack if lack in info.features else None
    return None


@contextlib.contextmanager
def unless_the_device_lacks_it():
    """For one case of many, so that the others still run."""
    try:
        yield
    except rs.DeviceError as error:
        if not lack_behind(error):
            raise


def open_backend(name):
    if problem := _problem(name):
        unavailable(name, problem)
    return {"cpu": Cpu, "cuda": Cuda, "opencl": OpenCl}[name](name)
