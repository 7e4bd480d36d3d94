"""Kernels as C, in the dialect of CUDA or of OpenCL."""

from __future__ import annotations

import itertools
import struct
import textwrap
from collections import ChainMap
from collections.abc import Mapping, Sequence

from restride._codegen import ir
from restride._codegen.ir import OPERATORS, Expr, Field, Kernel, Memory, Op, Type
from restride._codegen.render.dialects import Dialect

_MAX_PICKED = 4


def render_c(kernel: Kernel, dialect: Dialect) -> str:
    return render_program({"": kernel}, dialect)


def render_program(
    kernels: Mapping[str, Kernel], dialect: Dialect, constants: Mapping[str, bytes] = {}
) -> str:
    """Each kernel after what its types' names start with. The `constants` are memories that are not passed."""
    functions = [_CFunction(kernel, dialect, prefix, constants) for prefix, kernel in kernels.items()]
    helpers = dict.fromkeys(helper for each in functions for helper in each.helpers)
    return "\n".join(filter(None, [dialect.preamble, *helpers, *(each.text for each in functions)]))


def byte_list(data: bytes) -> str:
    """As an array's initialiser."""
    return (
        "{\n"
        + textwrap.fill(", ".join(map(str, data)), 110, initial_indent="  ", subsequent_indent="  ")
        + "\n}"
    )


class _CFunction:
    def __init__(self, kernel: Kernel, dialect: Dialect, prefix: str, constants: Mapping[str, bytes]) -> None:
        self._dialect, self._shared_bytes = dialect, kernel.shared_bytes
        self._prefix, self._constants = prefix, constants
        self._numbers = itertools.count()
        self._known: ChainMap[Expr | ir.Variable | Memory, str] = ChainMap()
        self.helpers: dict[str, None] = {}
        self._lines: list[str] = []
        self._depth = 1
        parameters = [self._declare_memory(memory) for memory in kernel.memories]
        parameters += [
            self._declare_block(f"{prefix}Arguments", "a", kernel.arguments),
            self._declare_block(f"{prefix}Values", "v", kernel.values),
        ]
        self._statements(kernel.body)
        group_size = "" if kernel.driver_chooses else dialect.group_size.format(kernel.threads)
        head = dialect.head.format(name=kernel.name, group_size=group_size)
        signature = f"{head}({', '.join(filter(None, parameters))}) {{"
        self.text = "\n".join([signature, *self._lines, "}\n"])

    def _declare_block(self, type_name: str, name: str, block: ir.Block) -> str:
        if not block.fields:
            return ""
        fields = [
            f"  {self._spell(field.type)} {field.name}{f'[{field.length}]' * (field.length > 1)};"
            for field in block.fields
        ]
        # Some drivers refuse a struct that ends in implicit padding.
        spare = block.layout.size - sum(field.size for field in block.fields)
        fields += [f"  unsigned char spare[{spare}];"] * bool(spare)
        opening = f"typedef struct {self._dialect.aligned_to_8} {{"
        self.helpers["\n".join([opening, *fields, f"}} {type_name};"])] = None
        return f"const {type_name} {name}"

    def _declare_memory(self, memory: Memory) -> str:
        """Open the function with what a memory needs there, and return its parameter."""
        dialect, name, pointer = self._dialect, memory.name, self._pointer_type(memory)
        if name in self._constants:
            self.helpers[dialect.constant.format(name=name, items=byte_list(self._constants[name]))] = None
            return ""
        if memory.space in dialect.images:
            return f"{dialect.images[memory.space]} {name}, long {name}_offset"
        if memory.space == "shared":
            self._emit(dialect.shared.format(name=name, words=self._shared_bytes // 16))
            self._emit(f"{pointer} {name} = ({pointer}){name}_words;")
            return ""
        if memory.count and dialect.has_addresses:
            self.helpers[f"struct List_{name} {{ {pointer} at[{memory.count}]; }};"] = None
            return f"const List_{name} {name}"
        # The memories of a list may be one and the same.
        names = [f"{name}_{index}" for index in range(memory.count)] or [name]
        restrict = "" if memory.count else dialect.restrict
        for each in names if dialect.arrival else ():
            self._emit(dialect.arrival.format(name=each, pointer=pointer))
        return ", ".join(dialect.parameter.format(name=each, pointer=pointer + restrict) for each in names)

    def _pointer_type(self, memory: Memory) -> str:
        return f"{self._dialect.spaces.get(memory.space)}unsigned char*"

    def _start_of(self, memory: Memory) -> str:
        if memory.index is None:
            return memory.name
        if memory not in self._known:
            index, name = self._value(memory.index), memory.name

            def among(first: int, stop: int) -> str:
                middle = (first + stop) // 2
                if middle == first:
                    return f"{name}_{first}"
                return f"({index} < {middle} ? {among(first, middle)} : {among(middle, stop)})"

            picked = f"{name}.at[{index}]" if self._dialect.has_addresses else among(0, memory.count)
            self._known[memory] = f"p{next(self._numbers)}"
            self._emit(f"{self._pointer_type(memory)} {self._known[memory]} = {picked};")
        return self._known[memory]

    def _spell(self, type_: Type) -> str:
        if type_.lanes > 1:
            assert type_.times(1) == ir.U32, "a GPU's only vectors are words"
            return f"uint{type_.lanes}"
        if type_.kind in ("bool", "float"):
            return {1: "bool", 32: "float", 64: "double"}[type_.bits]
        sign = "unsigned " if type_.kind == "uint" else "signed " * (type_.bits == 8)
        return sign + self._dialect.integers[type_.bits]

    def _emit(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def _block(self, opening: str, statements: Sequence[ir.Statement], closing: str = "}") -> None:
        self._emit(f"{opening} {{")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        self._statements(statements)
        self._depth, self._known = self._depth - 1, self._known.parents
        self._emit(closing)

    def _statements(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Let(value):
                    self._value(value)
                case ir.Declare(variable, value):
                    initial, self._known[variable] = self._value(value), f"m{next(self._numbers)}"
                    self._emit(f"{self._spell(variable.type)} {self._known[variable]} = {initial};")
                case ir.Assign(variable, value):
                    self._emit(f"{self._known[variable]} = {self._value(value)};")
                case ir.Store(memory, offset, value):
                    self._emit(f"{self._element(memory, offset, value.type)} = {self._value(value)};")
                case ir.Effect(op, args):
                    self._emit(f"{self._intrinsic(op, args)};")
                case ir.For():
                    self._for(statement)
                case ir.If(condition, body, otherwise):
                    self._block(f"if ({self._value(condition)})", body)
                    if otherwise:
                        self._block("else", otherwise)
                case _:
                    raise AssertionError(f"no C spelling for {statement}")

    def _for(self, loop: ir.For) -> None:
        start, stop, step = (self._value(bound) for bound in (loop.start, loop.stop, loop.step))
        counter = self._known[loop.counter] = f"i{next(self._numbers)}"
        self._emit("#pragma unroll 1")
        self._block(
            f"for ({self._spell(loop.counter.type)} {counter} = {start}; {counter} < {stop}; {counter} += {step})",
            loop.body,
        )

    def _value(self, expr: Expr) -> str:
        if expr.op == Op.CONST:
            return self._constant(expr.detail, expr.type)
        if expr.op == Op.FIELD and not expr.args:
            return _member(expr.detail)
        if expr.op == Op.FIELD and expr.args[0].op == Op.CONST:
            return f"{_member(expr.detail)}[{expr.args[0].detail // expr.type.size}]"
        if expr not in self._known:
            value, name = self._compute(expr), f"v{next(self._numbers)}"
            self._emit(f"const {self._spell(expr.type)} {name} = {value};")
            self._known[expr] = name
        return self._known[expr]

    def _constant(self, value: float, type_: Type) -> str:
        if type_.lanes > 1:
            return self._vector(type_, [self._constant(value, type_.times(1))] * type_.lanes)
        if type_.kind == "float":
            return (
                value.hex()
                if type_.bits == 64
                else f"{struct.unpack('f', struct.pack('f', value))[0].hex()}f"
            )
        suffix = "U" * (type_.kind == "uint") + "L" * (type_.bits == 64) * len(
            self._dialect.integers[64].split()
        )
        # The lowest value has no literal: its magnitude does not fit.
        return f"({value + 1}{suffix} - 1)" if value == -(1 << type_.bits - 1) else f"{value}{suffix}"

    def _vector(self, type_: Type, items: Sequence[str]) -> str:
        return self._dialect.make_vector.format(type=self._spell(type_), items=", ".join(items))

    def _compute(self, expr: Expr) -> str:
        match expr.op:
            case Op.VARIABLE:
                return self._known[expr.detail]
            case Op.LOAD:
                return self._element(expr.detail, expr.args[0], expr.type)
            case Op.PARAMETER:
                return str(expr.detail)
        args = [self._value(arg) for arg in expr.args]
        if args and (exact := self._dialect.exact.get((expr.op, expr.args[0].type, expr.type))):
            self.helpers[exact[1]] = None
            return f"{exact[0]}({', '.join(args)})"
        match expr.op:
            case Op.FIELD:
                if expr.detail.length > _MAX_PICKED:
                    return f"{_member(expr.detail)}[{args[0]} / {expr.type.size}]"
                return self._value(_pick(expr.detail, expr.args[0]))
            case Op.CONVERT:
                return f"({self._spell(expr.type)}){args[0]}"
            case Op.VIEW:
                views, given = self._dialect.views, self._spell(expr.args[0].type)
                return (views.get(self._spell(expr.type)) or views.get(f"from {given}", "{0}")).format(*args)
            case Op.SELECT:
                return "{} ? {} : {}".format(*args)
            case Op.LANE:
                return f"{args[0]}.{'xyzw'[expr.detail]}"
            case Op.VECTOR:
                return self._vector(expr.type, args)
        return f" {expr.op} ".join(args) if expr.op in OPERATORS else self._intrinsic(expr.op, expr.args)

    def _element(self, memory: Memory, offset: Expr, type_: Type) -> str:
        space = "constant" if memory.name in self._constants else memory.space
        pointer = f"{self._dialect.spaces[space]}{self._spell(type_)}*"
        return f"*({pointer})({self._start_of(memory)} + {self._value(offset)})"

    def _intrinsic(self, op: Op, args: Sequence[Expr]) -> str:
        values = [self._value(arg) for arg in args]
        if op not in self._dialect.helpers:
            return self._dialect.intrinsics[op].format(*values)
        self.helpers[self._dialect.helpers[op]] = None
        return f"{op}({', '.join(values)})"


def _member(field: Field) -> str:
    return f"{'v' if field.is_value else 'a'}.{field.name}"


def _pick(field: Field, offset: Expr) -> Expr:
    """Indexing by a variable makes some compilers copy all the arguments to slow memory."""
    items = [
        Expr(Op.FIELD, field.type, (ir.const(start, ir.I32),), field)
        for start in range(0, field.size, field.type.size)
    ]
    bit = field.type.size
    while len(items) > 1:
        is_odd = (offset & bit).differs(0)
        items = [ir.select(is_odd, odd, even) for even, odd in zip(items[::2], items[1::2], strict=True)]
        bit *= 2
    return items[0]
