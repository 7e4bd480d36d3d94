"""Conversions that involve more than a buffer: OpenCL images, and the way between host and GPU."""

import numpy as np

import restride as rs
from benchmarks.devices import check, opencl_copy, opencl_seconds, profiling_queue
from benchmarks.timing import wall_clock

SIZES = {"N": 64, "C": 256, "H": 56, "W": 56}
"""205 MB as float32."""


def _activation():
    return np.random.default_rng(0).standard_normal(tuple(SIZES.values()), np.float32)


def images(device):
    """Against a copy between buffers."""
    import pyopencl.array

    queue, host = profiling_queue(), _activation()
    x = pyopencl.array.to_device(queue, host)
    back = pyopencl.array.empty_like(x)
    for dtype in ("float16", "float32"):
        image = rs.convert(x, "NCHW", "mnn.image", dtype=dtype, stream=queue)
        copy = opencl_copy(queue, x.nbytes + x.size * np.dtype(dtype).itemsize)
        for name, source, formats, out in (
            ("into", x, ("NCHW", "mnn.image"), image),
            ("out of", image, ("mnn.image", "NCHW"), back),
        ):
            plan = rs.plan(source, *formats, sizes=SIZES, out=out)
            seconds = opencl_seconds(plan, source, out)
            yield f"{name} {dtype} image", {"copy": copy, "restride": seconds}
        check("restride", back.get(), host.astype(dtype).astype(np.float32))


def crossing(device):
    """Pageable float32 NCHW to float16 NHWC8c on the GPU and back, against each way to write it in PyTorch."""
    import torch

    host = _activation()
    x, back = torch.from_numpy(host), np.empty_like(host)
    into, last = torch.from_numpy(back), torch.channels_last
    packed = rs.convert(host, "NCHW", "NHWC8c", dtype="float16", device=device)
    theirs = x.cuda().to(torch.half, memory_format=last)
    check("restride", rs.permute(packed, range(5), device="cpu"), theirs.permute(0, 2, 3, 1).cpu().numpy())

    def finish(result):
        torch.cuda.synchronize()
        return result.finish() if device == "opencl" else None

    def fastest(*ways):
        return min(wall_clock(way, lambda _: torch.cuda.synchronize()) for way in ways)

    up = fastest(
        lambda: x.cuda().to(torch.half, memory_format=last),
        lambda: x.half().cuda().contiguous(memory_format=last),
        lambda: x.to(torch.half, memory_format=last).cuda(),
        lambda: x.to("cuda", torch.half, memory_format=last),
    )
    yield (
        "to the GPU",
        {
            "restride": wall_clock(
                lambda: rs.convert(host, "NCHW", "NHWC8c", dtype="float16", device=device), finish
            ),
            "torch": up,
        },
    )

    down = fastest(
        lambda: into.copy_(theirs),
        lambda: into.copy_(theirs.to(torch.float, memory_format=torch.contiguous_format)),
        lambda: into.copy_(theirs.contiguous().cpu()),
    )
    back[:] = 0
    yield (
        "to the host",
        {"restride": wall_clock(lambda: rs.convert(packed, "NHWC8c", "NCHW", out=back)), "torch": down},
    )
    check("restride", back, host.astype(np.float16).astype(np.float32))
