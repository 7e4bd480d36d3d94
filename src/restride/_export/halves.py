"""Casts to and from float16 for exported C: an instruction where there is one, else the rule of `casts`."""

from __future__ import annotations

from restride._base.dtypes import FLOAT16
from restride._codegen.ir import F32, U16, U32, Builder, Expr, Memory, Op, select, specialised, split
from restride._codegen.lower.casts import decode, encode
from restride._codegen.render.host_c import Definitions, c_type, render_body, without_unused

_X86 = {
    Op.HALF_TO_FLOAT: '"vcvtph2ps {%1, %0|%0, %1}" : "=v"(y) : "v"(x)',
    Op.FLOAT_TO_HALF: '"vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=v"(y) : "v"(x)',
}
_ARM = {
    Op.HALF_TO_FLOAT: '"fcvtl %0.4s, %1.4h" : "=w"(y) : "w"(x)',
    Op.FLOAT_TO_HALF: '"fcvtn %0.4h, %1.4s" : "=w"(y) : "w"(x)',
}


def half_casts(shared: Definitions) -> list[str]:
    """The definitions of those that have been used."""
    return [_definition(op, lanes, shared) for op, lanes in sorted(shared.half_casts)]


def _definition(op: Op, lanes: int, shared: Definitions) -> str:
    floats, halves = F32.times(lanes), U16.times(max(lanes, 8) if lanes > 1 else 1)
    given, result = map(c_type, (halves, floats) if op == Op.HALF_TO_FLOAT else (floats, halves))
    body = [f"  __asm__({_X86[op]});"] if lanes > 4 else _by_rule(op, lanes, shared)
    if lanes == 4:
        body = [
            "#if defined(__F16C__)", f"  __asm__({_X86[op]});",
            "#elif defined(__aarch64__)", f"  __asm__({_ARM[op]});",
            "#else", *body, "#endif",
        ]  # fmt: skip
    text = "\n".join(
        [f"HELPER {result} {op}_x{lanes}({given} x) {{", f"  {result} y = {{0}};", *body, "  return y;", "}"]
    )
    text = text.replace("= {0}", "= 0") if lanes == 1 else text
    return text if lanes == 1 else f"#if VECTOR_BYTES >= {floats.size}\n{text}\n#endif"


def _by_rule(op: Op, lanes: int, shared: Definitions) -> list[str]:
    code, source = Builder(), Memory("from", "input")
    if op == Op.HALF_TO_FLOAT:
        code.store(Memory("to", "output"), 0, _widened(source.load(0, U16.times(lanes))))
    else:
        code.store(Memory("to", "output"), 0, _narrowed(source.load(0, U32.times(lanes))))
    body = render_body(split(specialised(code.finish(op), {}), 16), shared)
    pointers = [
        "  const unsigned char *from = (const unsigned char *)&x;",
        "  unsigned char *to = (unsigned char *)&y;",
    ]
    return without_unused([*pointers, *body])


def _widened(halves: Expr) -> Expr:
    """Here and below, a NaN keeps its payload and turns quiet, as it does in the instructions."""
    number = decode(halves, FLOAT16, frozenset())
    return select(number.differs(number), number.view(U32) | 0x400000, number.view(U32))


def _narrowed(bits: Expr) -> Expr:
    number = bits.view(F32)
    rounded = encode(number, FLOAT16, frozenset(), toward_zero=False, saturate=False)
    return select(number.differs(number), rounded & (bits >> 13 | 0xFE00).to(U16), rounded)
