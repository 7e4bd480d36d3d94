"""Quantising, dequantising and repacking one large weight. Every result is checked."""

import functools
import operator

import numpy as np

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.devices import check, if_installed
from benchmarks.timing import in_turns, wall_clock

SHAPE = (14336, 8192)
GROUP = 128
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
GPTQ, AWQ = rs.Format("KN8k", "uint4"), rs.Format("KN 2n@1 4n@2", "uint4")


def _packed(codes, order, dtype):
    """Runs of codes along the last axis as words, the lowest nibble first."""
    nibbles = (codes[:, index :: len(order)].astype(dtype) << 4 * place for place, index in enumerate(order))
    return np.ascontiguousarray(functools.reduce(operator.or_, nibbles))


class _Layer:
    """A random weight, and what NumPy makes of it."""

    def __init__(self, n, k):
        rng = np.random.default_rng(0)
        self.sizes = {"N": n, "K": k}
        self.real = rng.standard_normal((n, k), np.float32) * np.float32(0.02)
        self.half = self.real.astype(np.float16)
        self.scales = rng.uniform(0.006, 0.009, (n, k // GROUP)).astype(np.float16)
        self.zero_points = rng.integers(6, 11, self.scales.shape, np.uint8)

        scale, zero = (each[..., None].astype(np.float32) for each in (self.scales, self.zero_points))
        codes = np.clip(np.rint(self.half.reshape(n, -1, GROUP) / scale) + zero, 0, 15)
        self.restored = ((codes - zero) * scale).astype(np.float16).reshape(n, k)
        codes = codes.astype(np.uint8).reshape(n, k)
        self.packed = _packed(codes, range(2), np.uint8)
        self.gptq = {
            "qweight": _packed(codes, range(8), np.int32).T.copy(),
            "qzeros": _packed(self.zero_points.T - 1, range(8), np.int32),
            "scales": self.scales.T.copy(),
        }
        self.awq = {
            "qweight": _packed(codes.T, AWQ_ORDER, np.int32),
            "qzeros": _packed(self.zero_points.T, AWQ_ORDER, np.int32),
            "scales": self.gptq["scales"],
        }


def _torch_quantise(w, scales, zero_points):
    quotients = w.view(*scales.shape, GROUP).float() / scales[..., None].float()
    codes = (quotients.round() + zero_points[..., None]).clamp(0, 15).byte().view(len(w), -1, 2)
    return codes[..., 0] | codes[..., 1] << 4


def _torch_nibbles(words, count, axis):
    import torch

    shifts = torch.arange(0, 4 * count, 4, dtype=words.dtype, device=words.device)
    return words.unsqueeze(axis + 1) >> shifts.view(-1, *[1] * (1 - axis)) & 15


def _torch_dequantise(packed, scales, zero_points):
    codes = _torch_nibbles(packed, 2, 1).reshape(*scales.shape, GROUP)
    return ((codes.float() - zero_points[..., None]) * scales[..., None].float()).view(len(packed), -1)


def _torch_awq_words(codes):
    return functools.reduce(operator.or_, (codes[..., n] << 4 * place for place, n in enumerate(AWQ_ORDER)))


def _torch_gptq_to_awq(qweight):
    return _torch_awq_words(_torch_nibbles(qweight, 8, 0).reshape(8 * len(qweight), -1, 8))


def _torch_repack(qweight, qzeros, scales):
    return {
        "qweight": _torch_gptq_to_awq(qweight),
        "qzeros": _torch_awq_words(_torch_nibbles(qzeros, 8, 1) + 1),
        "scales": scales.clone(),
    }


def _compiled(function):
    import torch

    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _one_pass(bench, layer, source, src, dst, expected, peer, operands=()):
    x, out = bench.put(source), bench.put(np.zeros_like(expected))
    plan = rs.plan(x, src, dst, sizes=layer.sizes, out=out)
    copy = bench.copy_clock(source.nbytes + expected.nbytes)
    seconds = in_turns({"copy": copy, "restride": lambda: bench.plan(plan, x, out)})
    check("restride", bench.get(out), expected)
    with if_installed():
        into, *tensors = map(bench.as_tensor, (out, x, *operands))
        call = _compiled(lambda into, *tensors: into.copy_(peer(*tensors)))
        into.zero_()
        seconds["torch.compile"] = bench.kernel(lambda: call(into, *tensors))
        # Triton's division is not rounded correctly, which moves some ties.
        wrong_share = np.mean(bench.get(out) != expected)
        assert wrong_share <= 0.01 * (peer is _torch_quantise), "torch.compile gave a wrong result"
    return seconds


def _whole_repack(bench, layer):
    """With its checks, its Python and its new arrays."""

    def checked(name, call):
        for key, result in call().items():
            check(name, bench.get(result), layer.awq[key])
        return bench.whole_call(call)

    tensors = {key: bench.put(values) for key, values in layer.gptq.items()}
    seconds = {
        "copy": bench.copy_clock(2 * sum(values.nbytes for values in layer.gptq.values()))(),
        "restride": checked("restride", lambda: rs.weights.repack(tensors, "gptq", "awq")),
    }
    with if_installed():
        theirs, call = {key: bench.as_tensor(each) for key, each in tensors.items()}, _compiled(_torch_repack)
        seconds["torch.compile"] = checked("torch.compile", lambda: call(**theirs))
    return seconds


def _q4_0(bench, layer):
    """From float32, which gguf would otherwise cast to. It has no copy, so gguf counts against restride."""
    import gguf

    def theirs():
        return gguf.quants.quantize(layer.real, gguf.GGMLQuantizationType.Q4_0)

    w = bench.put(layer.real)
    check("restride", bench.get(rs.weights.quantize(w, "q4_0")["blocks"]), theirs())
    return {"restride": bench.whole_call(lambda: rs.weights.quantize(w, "q4_0")), "gguf": wall_clock(theirs)}


def weights(device, shape=SHAPE):
    bench, layer = BENCHES[device](), _Layer(*shape)
    operands = bench.put(layer.scales), bench.put(layer.zero_points)
    halves = rs.Format("NK", "float16")
    codes = rs.Format("NK", "uint4", quant=rs.Quant(*operands, block={"N": 1, "K": GROUP}))
    passes = {
        "float16 to uint4": (layer.half, halves, codes, layer.packed, _torch_quantise, operands),
        "uint4 to float16": (layer.packed, codes, halves, layer.restored, _torch_dequantise, operands),
        "gptq to awq": (layer.gptq["qweight"], GPTQ, AWQ, layer.awq["qweight"], _torch_gptq_to_awq),
    }
    for name, arguments in passes.items():
        yield name, _one_pass(bench, layer, *arguments)
    yield "all of repack", _whole_repack(bench, layer)
    with if_installed():
        yield "q4_0 with its scales", _q4_0(bench, layer)
