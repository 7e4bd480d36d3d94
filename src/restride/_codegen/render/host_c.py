"""A CPU's kernels as C that is also C++, with the vector extensions of gcc and clang.

The kernel must be specialised and split. The text has no undefined behaviour, and gives the same bits whatever the
compiler would like to fuse. The files in `_export/c` define the macros that it uses. A streaming store is only a
wish: it streams if it is aligned, and if the kernel's field `streams` is not 0.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from restride._codegen import ir
from restride._codegen.ir import I64, OPERATORS, U8, Expr, Kernel, Memory, Op, Type

_MAX_INLINED = 70
_WRAPPING = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY)
_LOGICAL = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!="}
_DEFINITION = re.compile(r"\s*(?:const )?(?:\w+|unsigned char \*const) (\w+) = ")


def short_name(type_: Type) -> str:
    return f"{type_.kind[0]}{type_.bits}" + (f"x{type_.lanes}" if type_.lanes > 1 else "")


def c_type(type_: Type) -> str:
    if type_.lanes > 1:
        return short_name(type_)
    if type_.kind in ("bool", "float"):
        return {1: "int", 32: "float", 64: "double"}[type_.bits]
    return f"{type_.kind}{type_.bits}_t"


def literal(value: float, type_: Type) -> str:
    """Of a scalar."""
    if type_.kind == "float":
        return repr(float(value)) if type_.bits == 64 else f"{np.float32(value)!s}f"
    if value == -(1 << 63):
        return "INT64_MIN"
    if type_.kind != "uint" or type_.bits < 32:
        return str(value)
    return (str(value) if value < 256 else hex(int(value))) + ("u" if type_.bits == 32 else "ull")


def without_unused(lines: Sequence[str]) -> list[str]:
    """Definitions that no later line mentions would be warned of."""
    kept, used = [], set[str]()
    for line in reversed(lines):
        if not (found := _DEFINITION.match(line)) or found[1] in used:
            kept.append(line)
            used.update(re.findall(r"\w+", line))
    return kept[::-1]


class Definitions:
    """What the functions of one file share."""

    def __init__(self) -> None:
        self.types: set[Type] = set()
        self.helpers: dict[str, None] = {}
        self.orders: dict[tuple[int | None, ...], str] = {}
        self.half_casts: set[tuple[Op, int]] = set()
        """Each with the lanes of its floats."""

    def vector_lines(self) -> Iterable[str]:
        for type_ in sorted(self.types, key=lambda each: (each.size, each)):
            yield f"typedef {c_type(type_.times(1))} {short_name(type_)} VECTOR_OF({type_.size});"
        for order, name in self.orders.items():
            picks = ", ".join(str(-1 if pick is None else pick) for pick in order)
            yield " \\\n  ".join(textwrap.wrap(f"#define {name} {picks}", 108))


def render_body(kernel: Kernel, definitions: Definitions) -> list[str]:
    """Fields, parameters and memories are variables of the same names. Memories point at `unsigned char`."""
    return _Body(kernel, definitions).lines


class _Body:
    def __init__(self, kernel: Kernel, definitions: Definitions) -> None:
        self._definitions, self._uses = definitions, Counter(ir.expressions_in(kernel.body))
        self._numbers = itertools.count()
        self._known: ChainMap[Expr | ir.Variable, str] = ChainMap()
        self._is_data = cache(self._depends_on_memory)
        self.lines: list[str] = []
        self._statements(kernel.body)

    def _depends_on_memory(self, expr: Expr) -> bool:
        return expr.op == Op.LOAD or any(map(self._is_data, expr.args))

    def _spell(self, type_: Type) -> str:
        if type_.lanes > 1:
            self._definitions.types.add(type_)
        return c_type(type_)

    def _emit(self, line: str) -> None:
        self.lines.append("  " * len(self._known.maps) + line)

    def _block(self, opening: str, statements: Sequence[ir.Statement]) -> None:
        self._emit(f"{opening} {{")
        self._known = self._known.new_child()
        self._statements(statements)
        self._known = self._known.parents

    def _statements(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Let(value):
                    self._value(value, may_inline=False)
                case ir.Declare(variable, value):
                    initial, self._known[variable] = self._bare(value), f"m{next(self._numbers)}"
                    self._emit(f"{self._spell(variable.type)} {self._known[variable]} = {initial};")
                case ir.Assign(variable, value):
                    self._emit(f"{self._known[variable]} = {self._bare(value)};")
                case ir.Store(memory, offset, value, True) if value.type.lanes > 1:
                    place, stored = (
                        f"{memory.name} + {self._value(offset)}",
                        self._value(value, may_inline=False),
                    )
                    self._emit(f"STREAM_IF(streams, {self._spell(value.type)}, {place}, {stored});")
                case ir.Effect(Op.STORE_FENCE):
                    self._emit("STREAM_FENCE();")
                case ir.Store(memory, offset, value):
                    self._store(memory, offset, value)
                case ir.Effect(Op.PREFETCH, (base, offset)):
                    self._emit(f"PREFETCH({base.detail.name}, {self._bare(offset)});")
                case ir.For(counter, start, stop, step, body):
                    bounds = self._bare(start), self._value(stop, may_inline=False), self._value(step)
                    name = self._known[counter] = f"i{next(self._numbers)}"
                    head = "{0} {1} = {2}; {1} < {3}; {1} += {4}".format(c_type(counter.type), name, *bounds)
                    self._block(f"for ({head})", body)
                    self._emit("}")
                case ir.If(condition, body, otherwise):
                    self._block(f"if ({self._bare(condition)})", body)
                    if otherwise:
                        self._block("} else", otherwise)
                    self._emit("}")
                case _:
                    raise AssertionError(f"no C spelling for {statement}")

    def _store(self, memory: Memory, offset: Expr, value: Expr) -> None:
        type_, stored = value.type, self._bare(value)
        if type_.lanes > 1 or type_ == U8:
            self._emit(f"{self._element(memory, offset, type_, '')} = {stored};")
            return
        name = f"store_{short_name(type_)}"
        self._helper(f"void {name}(unsigned char *at, {c_type(type_)} x) {{ memcpy(at, &x, sizeof x); }}")
        self._emit(f"{name}({memory.name} + {self._value(offset)}, {stored});")

    def _load(self, memory: Memory, offset: Expr, type_: Type) -> str:
        if type_.lanes > 1 or type_ == U8:
            return self._element(memory, offset, type_, "const ")
        name, spelled = f"load_{short_name(type_)}", c_type(type_)
        self._helper(
            f"{spelled} {name}(const unsigned char *at) {{ {spelled} x; memcpy(&x, at, sizeof x); return x; }}"
        )
        return f"{name}({memory.name} + {self._value(offset)})"

    def _element(self, memory: Memory, offset: Expr, type_: Type, const: str) -> str:
        if type_ == U8:
            return f"{memory.name}[{self._bare(offset)}]"
        return f"*({const}{self._spell(type_)} *)({memory.name} + {self._value(offset)})"

    def _helper(self, definition: str) -> None:
        self._definitions.helpers[f"HELPER {definition}"] = None

    def _bare(self, expr: Expr) -> str:
        """Without the brackets that it would need as an operand."""
        text = self._value(expr)
        return text[1:-1] if text[0] == "(" and expr.op != Op.CONST else text

    def _value(self, expr: Expr, *, may_inline: bool = True) -> str:
        if expr.op == Op.CONST:
            return self._constant(expr)
        if expr.op in (Op.FIELD, Op.PARAMETER):
            return str(expr.detail.name if expr.op == Op.FIELD else expr.detail)
        if expr in self._known:
            return self._known[expr]
        text, spelled = self._compute(expr), self._spell(expr.type)
        is_index = expr.type.kind == "bool" or (expr.type.bits == 64 and not self._is_data(expr))
        is_plain = (is_index and expr.op != Op.VARIABLE) or expr.op == Op.VIEW
        if may_inline and is_plain and self._uses[expr] == 1 and len(text) <= _MAX_INLINED:
            return f"({text})"
        name = self._known[expr] = f"v{next(self._numbers)}"
        if expr.type.kind == "float" and expr.op in (Op.MULTIPLY, Op.DIVIDE):
            self._emit(f"{spelled} {name} = {text}; NO_FUSING({spelled}, {name});")
        else:
            self._emit(f"const {spelled} {name} = {text};")
        return name

    def _constant(self, expr: Expr) -> str:
        scalar = expr.type.times(1)
        text = literal(expr.detail, scalar)
        return text if expr.type.lanes == 1 else f"ALL({self._spell(expr.type)}, {text})"

    def _compute(self, expr: Expr) -> str:
        if expr.op == Op.VARIABLE:
            return self._known[expr.detail]
        if expr.op == Op.LOAD:
            return self._load(expr.detail, expr.args[0], expr.type)
        if expr.op == Op.SELECT:
            return self._select(expr)
        args, spelled = [self._value(arg) for arg in expr.args], self._spell(expr.type)
        match expr.op:
            case Op.CONVERT if expr.type.lanes > 1:
                return f"__builtin_convertvector({args[0]}, {spelled})"
            case Op.VIEW if expr.type.lanes == 1 and "float" in (expr.type.kind, expr.args[0].type.kind):
                given, name = expr.args[0].type, f"{short_name(expr.args[0].type)}_as_{short_name(expr.type)}"
                self._helper(
                    f"{spelled} {name}({c_type(given)} x) {{ {spelled} y; memcpy(&y, &x, sizeof y); return y; }}"
                )
                return f"{name}({args[0]})"
            case Op.CONVERT | Op.VIEW:
                return f"({spelled}){args[0]}"
            case Op.LANE | Op.VECTOR | Op.SPREAD | Op.SHUFFLE:
                return self._move_lanes(expr, args)
            case Op.MULTIPLY_HIGH:
                return self._multiply_high(expr.type, *args)
            case Op.HALF_TO_FLOAT | Op.FLOAT_TO_HALF:
                floats = expr.type if expr.op == Op.HALF_TO_FLOAT else expr.args[0].type
                self._definitions.half_casts.add((expr.op, floats.lanes))
                return f"{expr.op}_x{floats.lanes}({args[0]})"
        assert expr.op in OPERATORS, f"no C spelling for {expr.op}"
        return self._arithmetic(expr, *args)

    def _move_lanes(self, expr: Expr, args: Sequence[str]) -> str:
        if expr.op == Op.LANE:
            return f"{args[0]}[{args[1] if args[1:] else expr.detail}]"
        if expr.op == Op.VECTOR:
            return f"({c_type(expr.type)}){{{', '.join(args)}}}"
        if expr.op == Op.SPREAD:
            return f"ALL({c_type(expr.type)}, ({c_type(expr.args[0].type)}){args[0]})"
        orders = self._definitions.orders
        return f"SHUFFLE({args[0]}, {args[1]}, {orders.setdefault(expr.detail, f'ORDER{len(orders)}')})"

    def _multiply_high(self, type_: Type, left: str, right: str) -> str:
        if type_.lanes == 1:
            return f"(uint32_t)((uint64_t){left} * {right} >> 32)"
        pairs = self._spell(ir.U64.times(type_.lanes // 2))
        return f"({c_type(type_)})MULTIPLY_HIGH(({pairs}){left}, ({pairs}){right})"

    def _select(self, expr: Expr) -> str:
        condition, arms = expr.args[0], expr.args[1:]
        mask, *values = map(self._value, expr.args)
        if expr.type.kind == "float" and condition.op in (Op.LESS, Op.AT_MOST):
            for index in [index for index in (1, 0) if arms[index] in condition.args][:1]:
                name = f"v{next(self._numbers)}"
                self._emit(f"{c_type(expr.type)} {name} = {values[index]}; NO_FMAXNM({name});")
                values[index] = name
        if condition.type.lanes == 1:
            return "{} ? {} : {}".format(mask, *values)
        return "SELECT({}, {}, {}, {}, {})".format(c_type(expr.type), c_type(condition.type), mask, *values)

    def _arithmetic(self, expr: Expr, left: str, right: str) -> str:
        op, given, spelled = expr.op, expr.args[0].type, c_type(expr.type)
        if given.kind == "bool":
            return f"{left} {_LOGICAL[op]} {right}"
        if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) and expr.args[1].op == Op.CONST:
            right = str(expr.args[1].detail)
        if expr.type.kind == "bool" or given.kind == "float" or op in ir.COMPARISONS:
            is_mask = op in ir.COMPARISONS and given.lanes > 1
            return f"({spelled})({left} {op} {right})" if is_mask else f"{left} {op} {right}"
        # Guards keep indices from overflowing, but values may wrap, which C allows only if they are unsigned.
        may_overflow = op == Op.SHIFT_LEFT or (op in _WRAPPING and self._is_data(expr))
        is_promoted = given.lanes == 1 and given.bits < 32
        if may_overflow and (given.kind == "int" or is_promoted):
            unsigned = self._spell(ir.U32 if is_promoted else given._replace(kind="uint"))
            right = right if op == Op.SHIFT_LEFT and right.isdecimal() else f"({unsigned}){right}"
            return f"({spelled})(({unsigned}){left} {op} {right})"
        if given == I64 and op == Op.ADD and right[0] == "-":
            return f"{left} - {right[1:]}"
        return f"({spelled})({left} {op} {right})" if is_promoted else f"{left} {op} {right}"
