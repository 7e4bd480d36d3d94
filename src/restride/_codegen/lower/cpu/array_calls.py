"""A job as a call on two NumPy arrays. Comparing their shapes in Python would take longer than a small job does.

So would ctypes, so this is the body of a built-in function, which starts with the GIL held. That is bound to an array
of bytes: `ArrayChecks`, the extents and the strides of each array, and then the pool's job.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

from restride._codegen.ir import I32, I64, Builder, Kernel, Memory, Op, intrinsic, parameter, select

# NumPy's ABI fixes these fields of an array, which follow the header that every object has.
_DATA, _RANK, _SHAPE, _STRIDES, _FLAGS = 0, 8, 16, 24, 48
_WRITEABLE = 0x400


class ArrayChecks(NamedTuple):
    """Every field has 64 bits."""

    src_rank: int
    dst_rank: int
    overlaps_from: int
    overlaps_before: int
    """The distances from the source to the destination at which they may share bytes."""
    line_mask: int
    line_offset: int
    """The bits of the destination's address that the kernel counts on, and their values."""
    pool: int
    run: int
    release_gil: int
    take_gil: int
    read_integer: int
    make_bool: int


def build_run_on_arrays(header_bytes: int) -> Kernel:
    """run(x, out, scratch, helpers) is False for arrays that are not as expected, and leaves them alone."""
    code = Builder()
    bound, given, result = map(parameter, ("arguments", "src", "scratch"))
    x, out, scratch, helpers = (Memory.at(given).load(8 * index, I64) for index in range(4))
    start = code.let(Memory.at(bound + header_bytes).load(_DATA, I64))
    guard = SimpleNamespace(
        **{
            name: code.let(Memory.at(start).load(8 * index, I64))
            for index, name in enumerate(ArrayChecks._fields)
        }
    )
    arrays = [Memory.at(each + header_bytes) for each in (x, out)]
    src, dst = (code.let(array.load(_DATA, I64)) for array in arrays)
    matches = code.variable(
        ((dst - src < guard.overlaps_from) | (dst - src >= guard.overlaps_before))
        & (dst & guard.line_mask).equals(guard.line_offset)
        & (arrays[1].load(_FLAGS, I32) & _WRITEABLE).differs(0)
    )
    expected = start + 8 * len(ArrayChecks._fields)
    for array, rank in zip(arrays, (guard.src_rank, guard.dst_rank), strict=True):
        has_rank = code.let(array.load(_RANK, I32).to(I64).equals(rank))
        code.set(matches, code.get(matches) & has_rank)
        for field in (_SHAPE, _STRIDES):
            with code.loop(0, select(has_rank, rank * 8, 0), 8) as at:
                found = Memory.at(array.load(field, I64)).load(at, I64)
                code.set(matches, code.get(matches) & found.equals(Memory.at(expected).load(at, I64)))
            expected = code.let(expected + rank * 8)
    with code.when(code.get(matches)):
        count = code.let(intrinsic(Op.CALL, I64, guard.read_integer, helpers))
        memory = code.let(Memory.at(scratch + header_bytes).load(_DATA, I64))
        thread = code.let(intrinsic(Op.CALL, I64, guard.release_gil))
        code.effect(Op.CALL, guard.run, expected, src, dst, memory, guard.pool, count)
        code.effect(Op.CALL, guard.take_gil, thread)
    code.store(Memory.at(result), 0, intrinsic(Op.CALL, I64, guard.make_bool, code.get(matches).to(I64)))
    return code.finish("run_on_arrays")
