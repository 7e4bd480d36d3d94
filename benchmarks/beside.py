"""Repeated calls beside those of another checkout of restride: in one process, in turns, on the same arrays."""

import contextlib
import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import restride as rs
from benchmarks import devices
from benchmarks.timing import median_turn, wall_clock

_TURNS = 11
"""Enough to tell a few percent."""


def _exchange_modules(modules):
    present = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "restride"}
    sys.modules.update(modules)
    return present


class Checkout:
    """The restride in a folder of sources, with modules and a cache folder of its own."""

    def __init__(self, sources):
        spec = importlib.util.spec_from_file_location("restride", Path(sources, "restride", "__init__.py"))
        self._modules = {"restride": importlib.util.module_from_spec(spec)}
        with self.entered() as package:
            spec.loader.exec_module(package)

    @contextlib.contextmanager
    def entered(self):
        """Any call may import, so every use of the package belongs in here, and no use of ours."""
        ours, cache = _exchange_modules(self._modules), os.environ["RESTRIDE_CACHE_DIR"]
        os.environ["RESTRIDE_CACHE_DIR"] = str(Path(cache, "other"))
        try:
            yield sys.modules["restride"]
        finally:
            os.environ["RESTRIDE_CACHE_DIR"] = cache
            self._modules = _exchange_modules(ours)


def _on_cpu(case):
    _, x, out, expected = devices.cpu_arrays(case)

    def verify(name, call):
        out.view("uint8")[...] = 0xA5
        devices.check(name, call(), expected)

    return x, out, verify, wall_clock


def _on_cuda(case):
    import torch

    _, x, out, expected = devices.cuda_arrays(case)

    def verify(name, call):
        out.view(torch.uint8).fill_(0xA5)
        assert torch.equal(call(), expected), f"{name} gave a wrong result"

    return x, out, verify, devices.cuda_clock(case)


def plan_call(package, case, x, out, *, options):
    plan = package.plan(x, case.src, case.dst, out=out, **case.options, **options)
    return lambda: plan(x, out=out)


def convert_call(package, case, x, out):
    """With a new result, and only the arguments that a user would give."""
    convert, src, dst, mean, std = package.convert, case.src, case.dst, case.mean, case.std
    dtype = case.dst_dtype if case.dst_dtype != case.src_dtype else None
    return lambda: convert(x, src, dst, dtype=dtype, mean=mean, std=std)


def _timed(entered, clock, call):
    with entered():
        return clock(call)


def beside(other, device, make_call, case):
    x, out, verify, clock = {"cpu": _on_cpu, "cuda": _on_cuda}[device](case)
    clocks = {}
    for name, entered in (("restride", partial(contextlib.nullcontext, rs)), ("other", other.entered)):
        with entered() as package:
            call = make_call(package, case, x, out)
            verify(name, call)
        clocks[name] = partial(_timed, entered, clock, call)
    return median_turn(clocks, _TURNS)
