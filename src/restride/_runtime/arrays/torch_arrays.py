"""PyTorch tensors."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError, OutOfMemoryError
from restride._codegen.lower import WORD_BYTES
from restride._describe.placement import ArraySpec
from restride._runtime.arrays.tracking import recorder
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.cuda.device import CudaQueue, cuda_device, stream_handle
from restride._runtime.gpu import Gpu, Queue

_NO_OFFSET = 1 << 40
"""No offset into a storage is so large."""
_LARGE_BYTES = 4 << 20
"""From here on huge pages make first writes several times faster. NumPy asks for them, and PyTorch does not."""

# The public function builds a Stream object, which takes longer than a launch.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class PyTorch(Library):
    has_one_stream = True

    def view(self, array: torch.Tensor, stream: object) -> View:
        if (array.requires_grad and torch.is_grad_enabled()) or _has_tangent(array):
            raise ArgumentError(
                "a tensor needs a gradient that restride cannot give it: only the x of convert, permute, "
                "rearrange and plans gets one, in reverse mode; detach it"
            )
        if watching := recorder(torch):
            raise ArgumentError(
                f"{watching} cannot record this call, and would take its result for empty memory or a constant; "
                "make it outside, or use convert, permute or rearrange of a tensor without out"
            )
        if array.is_neg() or array.is_conj():
            array = _resolved(array, stream)
        try:
            address = array.data_ptr()
            where = (array.get_device(), address % WORD_BYTES) if array.is_cuda else array.device
            signature = array.shape, array.stride(), array.dtype, where
        except RuntimeError:
            raise ArgumentTypeError(
                f"this {array.layout} tensor has no plain memory to read; make it dense first"
            ) from None
        # Checked on every call: a tensor whose storage was freed looks like any other.
        if (
            address < _NO_OFFSET
            and address == array.storage_offset() * array.element_size()
            and array.numel()
        ):
            raise ArgumentTypeError(f"this {type(array).__name__} on {array.device} has no memory to read")
        return View(array, self, signature, address)

    def spec(self, view: View) -> ArraySpec:
        tensor = view.array
        dtype = as_dtype(tensor.dtype)
        return ArraySpec(tuple(tensor.shape), tuple(stride * dtype.size for stride in tensor.stride()), dtype)

    def is_current(self, view: View) -> bool:
        tensor, _, (shape, strides, _, _), address, _ = view
        return bool(tensor.data_ptr() == address and tensor.shape == shape and tensor.stride() == strides)

    def stride_unit(self, view: View) -> int:
        return int(view.array.element_size())

    def device(self, view: View, near: Device) -> Device:
        if view.array.is_cuda and torch.version.cuda:
            return cuda_device(view.array.get_device())
        if (device := view.array.device).type != "cpu":
            raise DeviceError(
                f"restride cannot reach tensors on {device}; move them to the CPU or an NVIDIA GPU"
            )
        return None

    def check_writable(self, array: torch.Tensor) -> None:
        if array.is_neg() or array.is_conj():
            raise ArgumentError("out carries a lazy negation or conjugation; pass a plain tensor")
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError("out needs a gradient, which writing into it would break; pass out.detach()")

    def has_arrays_on(self, device: Device) -> bool:
        return device is None or (device.kind == "cuda" and torch.cuda.is_available())

    def check_holds(self, spec: ArraySpec) -> None:
        if not hasattr(torch, spec.dtype.name):
            raise ArgumentTypeError(
                f"PyTorch {torch.__version__} has no {spec.dtype}; pass a 1-D uint8 tensor as out"
            )

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        if type(queue) is not CudaQueue:
            tensor = _empty_on_host(spec, getattr(torch, spec.dtype.name))
            if zeroed:
                ctypes.memset(tensor.data_ptr(), 0, spec.nbytes)
            return View(tensor, self, (), tensor.data_ptr())
        # PyTorch's allocator orders memory on the stream that is current.
        if self in queue.in_order or queue.is_on(current_stream(queue.device.index)):
            view = self.empty_on(queue.device, spec)
        else:
            with _on_stream(queue.stream, queue.device.index):
                view = self.empty_on(queue.device, spec)
        if zeroed:
            queue.clear(view.address, spec.nbytes)
        return view

    def empty_on(self, gpu: Gpu, spec: ArraySpec) -> View:
        try:
            # PyTorch reads a shape a third faster as arguments than as a tuple.
            tensor = torch.empty(
                *spec.shape or [()], dtype=getattr(torch, spec.dtype.name), device=_gpu(gpu.index)
            )
        except torch.cuda.OutOfMemoryError as error:
            raise OutOfMemoryError(f"cannot allocate {spec.nbytes:,} bytes on {gpu}") from error
        return View(tensor, self, (), tensor.data_ptr())

    def written(self, array: torch.Tensor) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def stream(self, view: View | None, device: Gpu) -> int:
        return int(current_stream(device.index))

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        assert isinstance(queue, CudaQueue)
        current = self.stream(view, queue.device)
        if queue.is_on(current):
            queue.in_order.add(self)
        elif is_callers_stream:
            view.array.record_stream(_as_torch_stream(queue.stream, queue.device.index))
        else:
            queue.interlock(current)


@cache
def _gpu(index: int) -> Any:
    return torch.device("cuda", index)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _as_torch_stream(handle: int, index: int) -> Any:
    if handle == stream_handle(None):
        return torch.cuda.default_stream(index)
    return torch.cuda.ExternalStream(handle, index)


def _on_stream(stream: object, index: int) -> Any:
    """Makes any library's stream PyTorch's current one."""
    return torch.cuda.stream(_as_torch_stream(stream_handle(stream), index))


def _resolved(tensor: torch.Tensor, stream: object) -> torch.Tensor:
    """A copy with its lazy negation or conjugation applied, on the stream that will read it."""
    if stream is None or not tensor.is_cuda:
        return tensor.resolve_neg().resolve_conj()
    with _on_stream(stream, tensor.device.index):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.resolve_neg().resolve_conj()


def _empty_on_host(spec: ArraySpec, dtype: torch.dtype) -> torch.Tensor:
    """In PyTorch's own memory, as no other can be resized."""
    nbytes = spec.nbytes
    try:
        tensor = torch.empty(spec.shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of host memory") from error
    if nbytes >= _LARGE_BYTES and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        lead = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(tensor.data_ptr() + lead), ctypes.c_size_t(nbytes - lead), advice)
    return tensor


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise


LIBRARY = PyTorch()
