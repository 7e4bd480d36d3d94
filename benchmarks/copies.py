"""The fastest copy on the CPU: `memmove` or streaming stores, on one thread or on all of restride's."""

import ctypes
from functools import partial
from typing import NamedTuple

from benchmarks.timing import aligned_empty, wall_clock
from restride._codegen.ir import I64, U8, Builder, Memory, Op, const, parameter
from restride._runtime.cpu.device import host_target, run_units
from restride._runtime.host import address_of_function

_UNIT_BYTES, _LINE_BYTES = 16 << 10, 64


class _Copy(NamedTuple):
    places: int
    """It reads so many at once, and streams its stores. With 0, it calls `memmove`."""

    def build(self):
        code = Builder()
        src, dst, first, last = map(parameter, ("src", "dst", "first", "last"))
        start, length = code.let(first * _UNIT_BYTES), code.let((last - first) * _UNIT_BYTES)
        if self.places:
            part, width = code.let(length // self.places), host_target().vector_bytes
            with code.loop(start, start + part, _LINE_BYTES) as line:
                for at in (line + part * place for place in range(self.places)):
                    for within in range(0, _LINE_BYTES, width):
                        value = Memory.at(src + at).load(within, U8.times(width))
                        code.store(Memory.at(dst + at), within, value, streaming=True)
            code.effect(Op.STORE_FENCE)
        else:
            memmove = const(address_of_function(ctypes.memmove), I64)
            code.effect(Op.CALL, memmove, dst + start, src + start, length)
        return code.finish("copy")


def host_copy(nbytes):
    """A clock for a copy that reads and writes `nbytes` in all, in the way that was fastest when it was made."""
    source, target = aligned_empty(nbytes // 2, "u1"), aligned_empty(nbytes // 2, "u1")
    source[:], target[:] = 1, 2
    ways = [(partial(target.__setitem__, ..., source), 1)]
    if units := len(source) // _UNIT_BYTES:
        ways += [
            (partial(_on_threads, _Copy(places), units, source, target), len(source) / (units * _UNIT_BYTES))
            for places in (0, 1, 2, 4)
        ]
    copy, factor = min(ways, key=lambda way: wall_clock(way[0], rounds=3) * way[1])
    return lambda: wall_clock(copy) * factor


def _on_threads(key, units, source, target):
    run_units(key, units, source.ctypes.data, target.ctypes.data, 2 * len(source))
