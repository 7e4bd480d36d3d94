"""`convert` on tensors of which no two have the same shape, beside einops or eager PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import restride as rs
from benchmarks.cases import Case
from benchmarks.devices import check, expected_result, if_installed
from benchmarks.frames import MEAN, STD
from benchmarks.streams.method import check_close, distinct, each_once

_BUFFER_BYTES = 256 << 20
"""More than a cache holds, so that an input is cold when its turn comes."""
_PICTURE, _ACTIVATION = (300, 700), (60, 110)
_FEWER_BATCHES = 5


def _einops(device):
    from einops import rearrange

    if device == "cpu":
        return lambda x: np.ascontiguousarray(rearrange(x, "n c h w -> n h w c"))
    return lambda x: rearrange(x, "n c h w -> n h w c").contiguous()


def _permuted(*order):
    return lambda device: lambda x: x.permute(order).contiguous()


def _statistics(device, *shape):
    import torch

    return (torch.tensor(values, device=device).view(shape) for values in (MEAN, STD))


def _planes(device, order=(2, 0, 1)):
    """Transposing with the cast and working in place is PyTorch's quickest way."""
    import torch

    mean, std = _statistics(device, 3, 1, 1)
    dense = torch.contiguous_format
    return lambda x: x.permute(order).to(torch.float32, memory_format=dense).sub_(mean).div_(std)


def _uploaded_planes(device):
    planes = _planes(device)
    return lambda x: planes(x.to(device))


def _half_planes(device):
    planes = _planes(device, (0, 3, 1, 2))
    return lambda x: planes(x).half()


def _half_pixels_of_four(device):
    from torch.nn.functional import pad

    mean, std = _statistics(device, 3)
    return lambda x: pad(x.float().sub_(mean).div_(std).half(), (0, 1)).unsqueeze(1)


def _blocks_of_eight(device):
    from torch.nn.functional import pad

    def convert(x):
        n, c, h, w = x.shape
        return pad(x, (0, 0, 0, 0, 0, -c % 8)).view(n, -1, 8, h, w).permute(0, 1, 3, 4, 2).contiguous()

    return convert


class _Job(NamedTuple):
    src: str
    dst: str
    bounds: tuple
    """Of the source's extents."""
    dtype: str
    peer: Callable
    """From a device to the same conversion, as a function of one array."""
    normalised: str | None = None
    """The result's dtype, if there is a mean and a std."""
    is_uploaded: bool = False


_TO_NHWC, _TO_NCHW = _permuted(0, 2, 3, 1), _permuted(0, 3, 1, 2)
_HWC = (_PICTURE, _PICTURE, 3)
_HW = (_ACTIVATION, _ACTIVATION)
_JOBS = {
    "tiny to NHWC": _Job("NCHW", "NHWC", (1, (2, 9), (2, 12), (2, 12)), "float32", _einops),
    "picture to CHW": _Job("HWC", "CHW", _HWC, "uint8", _planes, "float32"),
    "picture to float16 NCHW4c": _Job("NHWC", "NCHW4c", (1, *_HWC), "uint8", _half_pixels_of_four, "float16"),
    "picture from the host": _Job("HWC", "CHW", _HWC, "uint8", _uploaded_planes, "float32", is_uploaded=True),
    "activation to NHWC": _Job("NCHW", "NHWC", (1, 96, *_HW), "float32", _TO_NHWC),
    "activation float16 to NCHW": _Job("NHWC", "NCHW", (1, *_HW, 96), "float16", _TO_NCHW),
    "activation C=100 to NCHW8c": _Job("NCHW", "NCHW8c", (1, 100, *_HW), "float32", _blocks_of_eight),
}
# Sources of 16 to 64 MB.
_BATCHES = {
    "batch uint8 to float16 NCHW": _Job(
        "NHWC", "NCHW", (32, (420, 810), (420, 810), 3), "uint8", _half_planes, "float16"
    ),
    "batch float32 to NHWC": _Job("NCHW", "NHWC", ((12, 13), 96, *_HW), "float32", _TO_NHWC),
}


def _carved(buffer, shapes, step):
    """Contiguous arrays, each at the next multiple of `step` elements, and from the start again at the end."""
    arrays, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        if start + size > len(buffer):
            start = 0
        arrays.append(buffer[start : start + size].reshape(shape))
        start += size + -size % step
    return arrays


def _ours(job, bench):
    """Spelled as a user would: unpacking options would count against a tiny call."""
    convert, src, dst, dtype = rs.convert, job.src, job.dst, job.normalised
    if job.is_uploaded:
        device = bench.destination()
        return lambda x: convert(x, src, dst, dtype=dtype, mean=MEAN, std=STD, device=device)
    if job.normalised:
        return lambda x: convert(x, src, dst, dtype=dtype, mean=MEAN, std=STD)
    return lambda x: convert(x, src, dst)


def _expected(job, x):
    sizes = dict(zip(job.src, x.shape, strict=True))
    statistics = (MEAN, STD) if job.normalised else ()
    case = Case("", job.src, job.dst, sizes, job.dtype, job.normalised or job.dtype, *statistics)
    return expected_result(case, x)


def _measure(bench, name, job, count):
    shapes, itemsize = distinct(name, count, job.bounds), np.dtype(job.dtype).itemsize
    values = np.random.default_rng(0).uniform(0, 256, 1_000_003).astype(job.dtype)
    host, step = np.resize(values, _BUFFER_BYTES // itemsize), bench.alignment // itemsize
    inputs = _carved((bench.on_host if job.is_uploaded else bench.put)(host), shapes, step)
    expected = _expected(job, _carved(host, shapes, step)[-1])

    ours = _ours(job, bench)
    seconds = {"restride": each_once(bench, ours, inputs)}
    check("restride", bench.get(ours(inputs[-1])), expected)
    if bench.device != "opencl":
        with if_installed():
            peer, theirs = "einops" if job.peer is _einops else "torch", job.peer(bench.device)
            if peer == "torch":
                inputs = [bench.as_tensor(x) for x in inputs]
            seconds[peer] = each_once(bench, theirs, inputs)
            # PyTorch divides by the std, where restride multiplies by its inverse.
            check_close(peer, bench.get(theirs(inputs[-1])), expected, 0.004 if job.normalised else 0)
    return seconds


def rows(bench, count):
    return {
        name: partial(_measure, bench, name, job, inputs)
        for jobs, inputs in ((_JOBS, count), (_BATCHES, max(2, count // _FEWER_BATCHES)))
        for name, job in jobs.items()
        if bench.device != "cpu" or not job.is_uploaded
    }
