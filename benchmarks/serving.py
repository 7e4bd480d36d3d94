"""Whole calls of what a serving engine does at each step, into arrays that exist, beside a copy and PyTorch.

A token has 8 heads of 128, so a float16 page of 16 tokens takes 32 KiB. Ids are random, and on the device.
"""

from functools import partial

import numpy as np

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.cases import numpy_dtype
from benchmarks.devices import check, if_installed
from benchmarks.peers import as_tensor
from benchmarks.streams.method import beside_copy
from benchmarks.timing import graph_replay, in_turns

PAGE, HEADS, DEPTH, STEP_TOKENS = 16, 8, 128, 256
PAGES = {"cpu": 2048, "cuda": 8192, "opencl": 8192}
"""Those that a call moves. A cache has twice as many."""
FP8, LARGEST = "float8_e4m3fn", {"float8_e4m3fn": 448, "int8": 127}
PER_HEAD = {"T": 1, "H": 1}


def _halves(*shape):
    return np.resize(
        np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(np.float16), shape
    )


def _ids(count, extent):
    return np.random.default_rng(1).permutation(extent)[:count]


def _quantised(x, dtype, axes):
    """The codes and the scales, in NumPy."""
    scales = np.float32(abs(x).max(axes, keepdims=True)) / np.float32(LARGEST[dtype])
    steps = np.float32(x) / scales
    return (np.rint(steps) if dtype == "int8" else steps).astype(numpy_dtype(dtype)), scales.squeeze(axes)


def _torch_quantised(x, dtype, axes):
    scales = x.abs().amax(axes, keepdim=True).float() / LARGEST[str(dtype).removeprefix("torch.")]
    scales = scales.masked_fill(scales == 0, 1)
    steps = x / scales
    return (steps if dtype.is_floating_point else steps.round()).to(dtype), scales.squeeze(axes)


def _raw(tensor):
    """PyTorch cannot index float8 everywhere."""
    import torch

    return tensor.view(torch.uint8)


class _Rows:
    def __init__(self, device, peers):
        self._bench, self._device, self._pages = BENCHES[device](), device, PAGES[device]
        self._peers = [name for name in peers if name.startswith("torch") and device != "opencl"]

    def _put(self, array):
        return as_tensor(array).cuda() if self._device == "cuda" else self._bench.put(array)

    def _get(self, array):
        return _raw(array).cpu().numpy() if self._device == "cuda" else self._bench.get(array)

    def _peer_calls(self, function, arrays):
        for name in self._peers:
            with if_installed():
                import torch

                torch.compiler.reset()
                own = torch.compile(function, dynamic=False) if name == "torch.compile" else function
                yield (
                    name,
                    partial(own, *(each if self._device == "cuda" else as_tensor(each) for each in arrays)),
                )

    def _timed(self, call, nbytes, function, *arrays):
        """`function` does the same in PyTorch."""
        seconds = beside_copy(self._bench, call, nbytes)
        return seconds | {
            name: self._bench.whole_call(peer) for name, peer in self._peer_calls(function, arrays)
        }

    def pages(self, layout, reads, writes):
        count, order = self._pages, ["BTHD".index(axis) for axis in layout]
        source, ids = _halves(count * (1 + reads), PAGE, HEADS, DEPTH), _ids(count, 2 * count)
        slots = ids[::-1].copy()
        moved = (source[ids] if reads else source).transpose(order)
        x, out = self._put(source), self._put(np.zeros((count * (1 + writes), *moved.shape[1:]), np.float16))
        index, out_index = self._put(ids), self._put(slots)
        options = {"index": {"B": index}} if reads else {}
        call = partial(
            rs.convert, x, "BTHD", layout, out=out, **options, out_index={"B": out_index} if writes else None
        )
        check("restride", self._get(call())[slots if writes else ...], moved)

        def in_torch(x, out, index, out_index):
            out[out_index if writes else ...] = (x[index] if reads else x).permute(order)

        return self._timed(call, 2 * moved.nbytes, in_torch, x, out, index, out_index)

    def tokens(self):
        count = self._pages * PAGE
        source, ids = _halves(count, HEADS, DEPTH), _ids(count, 2 * count)
        x, slots = self._put(source), self._put(ids)
        cache = self._put(np.zeros((2 * self._pages, HEADS, PAGE, DEPTH), np.float16))
        call = partial(rs.convert, x, "THD", "TH16tD", out=cache, out_index={"T": slots})
        check("restride", self._get(call())[ids // PAGE, :, ids % PAGE], source)

        def in_torch(x, cache, slots):
            cache[slots // PAGE, :, slots % PAGE] = x

        return self._timed(call, 2 * source.nbytes, in_torch, x, cache, slots)

    def quantize(self, dtype, block):
        source = _halves(self._pages * PAGE, HEADS, DEPTH)
        axes = tuple(at for at, axis in enumerate("THD") if axis not in block)
        codes, found = _quantised(source, dtype, axes)
        x, out, scales = map(self._put, (source, np.zeros_like(codes), np.zeros_like(found)))
        call = partial(rs.quantize, x, "THD", "THD", block=block, out=out, scales=scales)
        check("restride", self._get(call()[0]), codes)

        def in_torch(x, out, scales):
            for target, values in zip((out, scales), _torch_quantised(x, out.dtype, axes), strict=True):
                target.copy_(values)

        return self._timed(call, source.nbytes + codes.nbytes + found.nbytes, in_torch, x, out, scales)

    def step(self, finds_scales, is_graph=False):
        """No copy stands beside it, since its time is that of the host, or of starting a kernel."""
        source, ids = _halves(STEP_TOKENS, HEADS, DEPTH), _ids(STEP_TOKENS, self._pages * PAGE)
        x, slots = self._put(source), self._put(ids)
        cache = self._put(np.zeros((self._pages, HEADS, PAGE, DEPTH), numpy_dtype(FP8)))
        scales = self._put(np.ones((self._pages * PAGE, HEADS), np.float32))
        options = {"out": cache, "out_index": {"T": slots}}
        if finds_scales:
            call = partial(rs.quantize, x, "THD", "TH16tD", block=PER_HEAD, scales=scales, **options)
            codes, _ = _quantised(source, FP8, (2,))
        else:
            call = partial(rs.convert, x, "THD", rs.Format("TH16tD", FP8, quant=rs.Quant(1 / 64)), **options)
            codes = (np.float32(source) * 64).astype(numpy_dtype(FP8))
        call()
        check("restride", self._get(cache)[ids // PAGE, :, ids % PAGE], codes)

        def in_torch(x, cache, scales, slots):
            if finds_scales:
                codes, scales[slots] = _torch_quantised(x, cache.dtype, (2,))
            else:
                codes = (x * 64).clamp(-448, 448).to(cache.dtype)
            _raw(cache)[slots // PAGE, :, slots % PAGE] = _raw(codes)

        calls = {"restride": call, **dict(self._peer_calls(in_torch, (x, cache, scales, slots)))}
        clock = graph_replay if is_graph else self._bench.whole_call
        return in_turns({name: partial(clock, each) for name, each in calls.items()})


def rows(device, is_wanted, peers):
    measures = _Rows(device, peers)
    moves = {"gather": (True, False), "scatter": (False, True), "copy": (True, True)}
    jobs = {
        **{
            f"{move} pages, BTHD to {layout}": partial(measures.pages, layout, *sides)
            for layout in ("BHTD", "BHDT")
            for move, sides in moves.items()
        },
        "scatter tokens, THD to TH16tD": measures.tokens,
        "quantize each token and head, fp8": partial(measures.quantize, FP8, PER_HEAD),
        "quantize each token and head, int8": partial(measures.quantize, "int8", PER_HEAD),
        "quantize each token, fp8": partial(measures.quantize, FP8, {"T": 1}),
        "quantize the whole tensor, fp8": partial(measures.quantize, FP8, {}),
        "step, scales from the data": partial(measures.step, finds_scales=True),
        "step, one given scale": partial(measures.step, finds_scales=False),
    }
    if device == "cuda":
        jobs["step in a graph, scales from the data"] = partial(
            measures.step, finds_scales=True, is_graph=True
        )
    return ((name, measure()) for name, measure in jobs.items() if is_wanted(name))
