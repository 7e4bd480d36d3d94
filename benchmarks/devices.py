"""One case on one device: seconds for the copy, for restride and for each peer. Every result is checked."""

import contextlib
import functools

import numpy as np

import restride as rs
from benchmarks import peers
from benchmarks.cases import numpy_dtype
from benchmarks.copies import host_copy
from benchmarks.onednn import onednn_peer
from benchmarks.timing import aligned_empty, graph_replay, in_turns, opencl_events, wall_clock

PEERS = ("numpy", "torch", "torch.compile", "jax", "onednn")
_MIB = 1 << 20
_JAX_SOURCES_ON_GPU = 8
_LONG_ENOUGH_FOR_A_GRAPH = 32 * _MIB


def cpu_threads():
    return int(rs.devices()[0].features[0].split()[0])


def check(name, result, expected):
    if not np.array_equal(
        np.ascontiguousarray(result).reshape(-1).view(np.uint8), expected.reshape(-1).view(np.uint8)
    ):
        raise AssertionError(f"{name} gave a wrong result")


def if_installed():
    return contextlib.suppress(ImportError, NotImplementedError)


def expected_result(case, x):
    expected = np.empty(case.dst_shape, numpy_dtype(case.dst_dtype))
    try:
        peers.torch_peer(case, peers.as_tensor(x), peers.as_tensor(expected))()
    except ImportError:
        peers.numpy_peer(case, x, expected)()
    return expected


def _jax_clock(case, whole, expected, platform, count):
    import jax

    jax.config.update("jax_enable_x64", True)
    first = jax.device_put(whole, jax.devices(platform)[0])
    call = peers.jax_peer(case, [first, *(first.copy() for _ in range(count - 1))])
    check("jax", call()[0], expected)
    timed = call if count > 1 else lambda: jax.block_until_ready(call())
    return lambda: wall_clock(timed, jax.block_until_ready) / count


def cpu_arrays(case):
    """What the source is sliced from, the source, an output, and what that should come to hold."""
    whole = case.random_source()
    x = case.sliced(whole)
    expected = expected_result(case, x)
    out = case.sliced_out(
        (np.empty if case.numpy_out else aligned_empty)(case.whole_out_shape, expected.dtype)
    )
    return whole, x, out, expected


def on_cpu(case, chosen, options):
    whole, x, out, expected = cpu_arrays(case)
    plan = rs.plan(x, case.src, case.dst, out=out, **case.options, **options)
    makers = {
        "restride": lambda: lambda: plan(x, out=out),
        "numpy": lambda: peers.numpy_peer(case, x, out),
        "torch": lambda: peers.torch_peer(case, peers.as_tensor(x), peers.as_tensor(out)),
        "torch.compile": lambda: peers.torch_compile_peer(case, peers.as_tensor(x), peers.as_tensor(out)),
        "onednn": lambda: onednn_peer(case, x, out),
    }
    clocks = {"copy": host_copy(case.nbytes)}
    for name in ("restride", *chosen):
        with if_installed():
            if name == "jax":
                clocks[name] = _jax_clock(case, whole, expected, "cpu", 1)
                continue
            call = makers[name]()
            out[...] = 111
            call()
            check(name, out, expected)
            clocks[name] = functools.partial(wall_clock, call)
    return in_turns(clocks)


def cuda_copy(nbytes, clock=graph_replay):
    """A clock for a copy that reads and writes `nbytes` in all."""
    import torch

    # In a graph, a copy of a ragged number of bytes is a third slower.
    half = nbytes // 2 // _MIB * _MIB if nbytes > _LONG_ENOUGH_FOR_A_GRAPH else nbytes // 2
    origin = torch.randint(256, (half,), dtype=torch.uint8, device="cuda")
    into = torch.empty_like(origin)
    return lambda: clock(lambda: into.copy_(origin)) * nbytes / (2 * half)


def cuda_arrays(case):
    """As `cpu_arrays`. The first stays on the host."""
    import torch

    whole = case.random_source()
    x = case.sliced(peers.as_tensor(whole).cuda())
    out, expected = (
        torch.empty(shape, dtype=getattr(torch, case.dst_dtype), device="cuda")
        for shape in (case.whole_out_shape, case.dst_shape)
    )
    peers.torch_peer(case, x, expected)()
    return whole, x, case.sliced_out(out), expected


def cuda_clock(case):
    import torch

    if case.nbytes > _LONG_ENOUGH_FOR_A_GRAPH:
        return graph_replay
    return lambda call: wall_clock(call, lambda _: torch.cuda.synchronize())


def on_cuda(case, chosen, options):
    import torch

    whole, x, out, expected = cuda_arrays(case)
    plan = rs.plan(x, case.src, case.dst, out=out, **case.options, **options)
    makers = {
        "restride": lambda: lambda: plan(x, out=out),
        "torch": lambda: peers.torch_peer(case, x, out),
        "torch.compile": lambda: peers.torch_compile_peer(case, x, out),
    }
    is_large = case.nbytes > _LONG_ENOUGH_FOR_A_GRAPH
    clock = cuda_clock(case)
    seconds = {"copy": cuda_copy(case.nbytes, clock)()}
    for name in ("restride", *chosen):
        with if_installed():
            if name == "jax":
                on_host = expected.view(-1).view(torch.uint8).cpu().numpy()
                seconds[name] = _jax_clock(
                    case, whole, on_host, "gpu", _JAX_SOURCES_ON_GPU if is_large else 1
                )()
            elif name in makers:
                out.fill_(111)
                seconds[name] = clock(makers[name]())
                assert torch.equal(out, expected), f"{name} gave a wrong result"
    return seconds


@functools.cache
def profiling_queue():
    import pyopencl as cl

    queue = rs.opencl.default_queue()
    return cl.CommandQueue(queue.context, queue.device, cl.command_queue_properties.PROFILING_ENABLE)


def opencl_seconds(plan, x, out):
    queue = profiling_queue()
    return opencl_events(queue, lambda: rs.opencl.events(plan(x, out=out, stream=queue))[-1])


def opencl_copy(queue, nbytes):
    import pyopencl as cl
    import pyopencl.array

    half = nbytes // 2 // _MIB * _MIB or nbytes // 2
    origin = cl.array.to_device(
        queue, np.resize(np.random.default_rng(0).integers(256, size=_MIB, dtype=np.uint8), half)
    )
    into = cl.array.empty_like(origin)
    return opencl_events(queue, lambda: cl.enqueue_copy(queue, into.data, origin.data)) * nbytes / (2 * half)


def on_opencl(case, chosen, options):
    import pyopencl as cl
    import pyopencl.array

    queue, whole = profiling_queue(), case.random_source()
    x = case.sliced(cl.array.to_device(queue, whole))
    whole_out = cl.array.empty(queue, case.whole_out_shape, numpy_dtype(case.dst_dtype))
    out = case.sliced_out(whole_out)
    plan = rs.plan(x, case.src, case.dst, out=out, **case.options, **options)
    seconds = {
        "copy": opencl_copy(queue, case.nbytes),
        "restride": opencl_seconds(plan, x, out),
    }
    check("restride", case.sliced_out(whole_out.get()), expected_result(case, case.sliced(whole)))
    return seconds
