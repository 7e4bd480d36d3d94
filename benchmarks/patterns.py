"""The einops patterns of everyday models, as whole calls of `rearrange`. Every result is checked."""

from functools import partial
from typing import NamedTuple

import einops
import numpy as np

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.devices import check, if_installed
from benchmarks.timing import in_turns


class Case(NamedTuple):
    shape: tuple
    dtype: str
    pattern: str
    lengths: dict


_SPACE_TO_DEPTH = "b c (h p) (w q) -> b (p q c) h w"
_PIXEL_SHUFFLE = "b (c p q) h w -> b c (h p) (w q)"
_WINDOWS = "b (h p) (w q) c -> (b h w) (p q) c"
CASES = {
    "patchify 16": Case((256, 3, 224, 224), "float32", "b c (h p) (w q) -> b (h w) (p q c)", {"p": 16, "q": 16}),
    "patchify 14": Case((192, 3, 336, 336), "float16", "b c (h p) (w q) -> b (h w) (c p q)", {"p": 14, "q": 14}),
    "space to depth 2": Case((64, 3, 640, 640), "float16", _SPACE_TO_DEPTH, {"p": 2, "q": 2}),
    "space to depth 8": Case((24, 3, 1080, 1920), "uint8", _SPACE_TO_DEPTH, {"p": 8, "q": 8}),
    "pixel shuffle 3": Case((6, 27, 360, 640), "float32", _PIXEL_SHUFFLE, {"p": 3, "q": 3}),
    "pixel shuffle 4": Case((12, 48, 270, 480), "float16", _PIXEL_SHUFFLE, {"p": 4, "q": 4}),
    "window partition 7": Case((256, 56, 56, 96), "float16", _WINDOWS, {"p": 7, "q": 7}),
    "window partition 16": Case((3, 256, 256, 180), "float32", _WINDOWS, {"p": 16, "q": 16}),
    "split attention heads": Case((16, 2048, 2304), "float16", "b n (t h d) -> t b h n d", {"t": 3, "h": 12}),
    "merge attention heads": Case((8, 32, 2048, 128), "float16", "b h n d -> b n (h d)", {}),
}  # fmt: skip
TINY = Case((1, 4, 4, 4), "float32", _SPACE_TO_DEPTH, {"p": 2, "q": 2})


def _source_and_result(case):
    x = np.resize(np.random.default_rng(0).uniform(0, 127, 1_000_003).astype(case.dtype), case.shape)
    return x, einops.rearrange(x, case.pattern, **case.lengths)


def _compiled(case, x, out):
    import torch

    torch.compiler.reset()

    def write(x, out):
        return out.copy_(einops.rearrange(x, case.pattern, **case.lengths))

    return partial(torch.compile(write, dynamic=False, fullgraph=True), x, out)


def _large(bench, case, peers):
    """einops takes no `out`, so its time includes an allocation."""
    host, expected = _source_and_result(case)
    x, out = bench.put(host), bench.put(np.zeros(expected.shape, case.dtype))
    ours = partial(rs.rearrange, x, case.pattern, out=out, **case.lengths)
    check("restride", bench.get(ours()), expected)
    clock = bench.whole_call if bench.device == "opencl" else bench.kernel
    clocks = {"copy": bench.copy_clock(2 * host.nbytes), "restride": partial(clock, ours)}
    calls = {}
    with if_installed():
        tensor = bench.as_tensor(x)
        if "torch" in peers:
            calls["einops"] = lambda: einops.rearrange(tensor, case.pattern, **case.lengths).contiguous()
        if "torch.compile" in peers:
            calls["torch.compile"] = _compiled(case, tensor, bench.as_tensor(out).zero_())
    for name, call in calls.items():
        check(name, call().cpu().numpy(), expected)
        clocks[name] = partial(clock, call)
    return in_turns(clocks)


def large(device, is_wanted, peers):
    bench = BENCHES[device]()
    return ((name, _large(bench, case, peers)) for name, case in CASES.items() if is_wanted(name))


def tiny(device, is_wanted):
    """One call again and again, beside einops with its copy."""
    bench, (host, expected) = BENCHES[device](), _source_and_result(TINY)
    arrays = {"tiny array": (host, np.ascontiguousarray)} if device == "cpu" else {}
    with if_installed():
        tensor = bench.as_tensor(bench.put(host))
        arrays["tiny tensor"] = tensor, type(tensor).contiguous
    for name in filter(is_wanted, arrays):
        yield name, _tiny(bench, *arrays[name], expected)


def _tiny(bench, x, contiguous, expected):
    calls = {
        "restride": lambda: rs.rearrange(x, TINY.pattern, **TINY.lengths),
        "einops": lambda: contiguous(einops.rearrange(x, TINY.pattern, **TINY.lengths)),
    }
    check("restride", bench.get(calls["restride"]()), expected)
    return in_turns({name: partial(bench.whole_call, call) for name, call in calls.items()}, turns=7)
