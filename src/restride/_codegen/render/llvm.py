"""Kernels as LLVM text.

The text goes straight to code generation: LLVM's optimiser would cost more time than all the rest, and
would undo the shuffle networks. Pointers are typed, as that is the spelling that every llvmlite reads.
"""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from restride._codegen import ir
from restride._codegen.ir import I64, OPERATORS, Expr, Field, Kernel, Memory, Op, Type

PARAMETERS = ("arguments", "src", "dst", "scratch", "first", "last")
"""Every function takes these six integers. The first points at its blocks of arguments and of values, and after
those at the addresses of its other memories."""

_DEFAULT_MXCSR = 0x1F80
_INTEGER_OPS = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.DIVIDE: "udiv",
    Op.AND: "and",
    Op.OR: "or",
    Op.XOR: "xor",
    Op.SHIFT_LEFT: "shl",
}
_FLOAT_OPS = {Op.ADD: "fadd", Op.SUBTRACT: "fsub", Op.MULTIPLY: "fmul", Op.DIVIDE: "fdiv"}
_PREDICATES = {
    "float": {Op.LESS: "fcmp olt", Op.AT_MOST: "fcmp ole", Op.EQUAL: "fcmp oeq", Op.DIFFERENT: "fcmp une"},
    "int": {Op.LESS: "icmp slt", Op.AT_MOST: "icmp sle", Op.EQUAL: "icmp eq", Op.DIFFERENT: "icmp ne"},
    "uint": {Op.LESS: "icmp ult", Op.AT_MOST: "icmp ule", Op.EQUAL: "icmp eq", Op.DIFFERENT: "icmp ne"},
}
_MULTIPLY_PAIRS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}

_Held = dict[ir.Variable, str]
"""The value that each variable has at some point. With no optimiser, one kept in memory would stay there."""


def other_memories(kernel: Kernel) -> list[Memory]:
    return [memory for memory in kernel.memories if memory.name not in PARAMETERS]


def render_llvm(kernels: Sequence[Kernel], *, x86: bool) -> str:
    declarations: set[str] = set()
    functions = [_LlvmFunction(kernel, declarations, x86=x86).text for kernel in kernels]
    return "\n".join([*functions, *sorted(declarations), "!0 = !{i32 1}", ""])


def render_entry(name: str, kernel: Kernel, parameters: int, fields: int) -> str:
    """A function of up to three integers, for a caller that wants a result.

    Kernels return nothing and have no stack, so it lends one as `scratch`, and returns the first 64-bit field of that.
    """
    given = [f"i64 %{each}" for each in PARAMETERS[:parameters]]
    return f"""define i64 @{name}({", ".join(given)}) nounwind {{
  %fields = alloca i64, i32 {fields}
  %stack = ptrtoint i64* %fields to i64
  call void @{kernel.name}({", ".join([*given, *["i64 0"] * (3 - parameters)])}, i64 %stack, i64 0, i64 0)
  %result = load i64, i64* %fields
  ret i64 %result
}}
"""


def _spell(type_: Type, scalar: str = "") -> str:
    scalar = scalar or (
        {32: "float", 64: "double"}[type_.bits] if type_.kind == "float" else f"i{type_.bits}"
    )
    return f"<{type_.lanes} x {scalar}>" if type_.lanes > 1 else scalar


def _constant(value: float, type_: Type) -> str:
    if type_.lanes > 1:
        lane = f"{_spell(type_.times(1))} {_constant(value, type_.times(1))}"
        return f"<{', '.join([lane] * type_.lanes)}>"
    if type_.kind != "float":
        return str(value)
    if type_.bits == 32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _conversion(given: Type, wanted: Type) -> str:
    if given.kind == wanted.kind == "float":
        return "fpext" if wanted.bits > given.bits else "fptrunc"
    if given.kind == "float":
        return "fptosi" if wanted.kind == "int" else "fptoui"
    if wanted.kind == "float":
        return "sitofp" if given.kind == "int" else "uitofp"
    if wanted.bits > given.bits:
        return "sext" if given.kind == "int" else "zext"
    return "trunc" if wanted.bits < given.bits else "bitcast"


def _assigned(statements: Sequence[ir.Statement]) -> Iterator[ir.Variable]:
    for statement in statements:
        if isinstance(statement, ir.Assign):
            yield statement.variable
        yield from _assigned([*getattr(statement, "body", ()), *getattr(statement, "otherwise", ())])


def _phi(variable: ir.Variable, ways: Mapping[str, _Held]) -> str:
    return f"phi {_spell(variable.type)} " + ", ".join(
        f"[{held[variable]}, %{block}]" for block, held in ways.items()
    )


class _LlvmFunction:
    def __init__(self, kernel: Kernel, declarations: set[str], *, x86: bool) -> None:
        self._declarations, self._x86 = declarations, x86
        self._numbers = itertools.count()
        self._known: ChainMap[Expr | Memory, str] = ChainMap()
        self._held: _Held = {}
        self._lines: list[str] = []
        self._block = "entry"

        arguments, values = kernel.arguments, kernel.values
        self._offsets = arguments.offsets | {
            name: arguments.layout.size + offset for name, offset in values.offsets.items()
        }
        past = arguments.layout.size + values.layout.size
        self._addresses: dict[str, str] = {}
        for memory in other_memories(kernel):
            self._offsets[f"&{memory.name}"] = past
            self._addresses[memory.name] = self._load_field(Field(f"&{memory.name}", I64))
            past += max(memory.count, 1) * I64.size
        fields = (*arguments.fields, *values.fields)
        self._fields = {field.name: self._load_field(field) for field in fields if field.length == 1}
        self._statements(kernel.body)

        parameters = ", ".join(f"i64 %{name}" for name in PARAMETERS)
        head = f'define void @{kernel.name}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        self.text = "\n".join([head, "entry:", *self._lines, "  ret void", "}"])

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def _define(self, instruction: str) -> str:
        name = self._name("%v")
        self._emit(f"{name} = {instruction}")
        return name

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _statements(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Let(value):
                    self._value(value)
                case ir.Declare(variable, value) | ir.Assign(variable, value):
                    self._held[variable] = self._value(value)
                case ir.Store(memory, offset, value, streaming):
                    pointer = self._pointer(memory, offset, value.type)
                    hint = f"align {min(value.type.size, 64)}, !nontemporal !0" if streaming else "align 1"
                    self._emit(f"store {self._typed(value)}, {pointer}, {hint}")
                case ir.Effect(op, args):
                    self._effect(op, args)
                case ir.For():
                    self._for(statement)
                case ir.While():
                    self._while(statement)
                case ir.If():
                    self._if(statement)

    @contextmanager
    def _looping(self, label: str, body: Sequence[ir.Statement]) -> Iterator[None]:
        """Start a loop's first block. What the variables hold when it comes round is known only at the end."""
        ways, changing = {self._block: dict(self._held)}, set(_assigned(body))
        self._start(label)
        names = {variable: self._name("%v") for variable in self._held if variable in changing}
        opening = len(self._lines)
        self._held |= names
        with self._scope():
            yield
        ways[self._block] = self._held
        self._lines[opening:opening] = [
            f"  {name} = {_phi(variable, ways)}" for variable, name in names.items()
        ]

    def _join(self, label: str, ways: Mapping[str, _Held]) -> None:
        self._start(label)
        first, second = ways.values()
        self._held = {
            variable: name if name == second[variable] else self._define(_phi(variable, ways))
            for variable, name in first.items()
            if variable in second
        }

    def _for(self, loop: ir.For) -> None:
        start, stop, step = (self._value(bound) for bound in (loop.start, loop.stop, loop.step))
        body, latch, done = (self._name(label) for label in ("loop", "latch", "done"))
        counter, following, type_ = self._name("%i"), self._name("%next"), _spell(loop.counter.type)
        enter, before = self._define(f"icmp slt {type_} {start}, {stop}"), self._block
        skipped = dict(self._held)
        self._emit(f"br i1 {enter}, label %{body}, label %{done}")
        with self._looping(body, loop.body):
            self._emit(f"{counter} = phi {type_} [{start}, %{before}], [{following}, %{latch}]")
            self._known[loop.counter] = counter
            self._statements(loop.body)
            self._emit(f"br label %{latch}")
            self._start(latch)
        self._emit(f"{following} = add {type_} {counter}, {step}")
        again = self._define(f"icmp slt {type_} {following}, {stop}")
        self._emit(f"br i1 {again}, label %{body}, label %{done}")
        self._join(done, {before: skipped, latch: self._held})

    def _while(self, loop: ir.While) -> None:
        body, done = self._name("repeat"), self._name("done")
        self._emit(f"br label %{body}")
        with self._looping(body, loop.body):
            self._statements(loop.body)
        self._emit(f"br i1 {self._held[loop.again]}, label %{body}, label %{done}")
        self._start(done)

    def _if(self, branch: ir.If) -> None:
        then, otherwise, done = (self._name(label) for label in ("then", "else", "done"))
        self._emit(f"br {self._typed(branch.condition)}, label %{then}, label %{otherwise}")
        before, ways = self._held, {}
        for label, statements in ((then, branch.body), (otherwise, branch.otherwise)):
            self._start(label)
            self._held = dict(before)
            with self._scope():
                self._statements(statements)
            self._emit(f"br label %{done}")
            ways[self._block] = self._held
        self._join(done, ways)

    def _typed(self, expr: Expr) -> str:
        return f"{_spell(expr.type)} {self._value(expr)}"

    def _value(self, expr: Expr) -> str:
        if expr.op == Op.CONST:
            return _constant(expr.detail, expr.type)
        if expr not in self._known:
            self._known[expr] = self._compute(expr)
        return self._known[expr]

    def _compute(self, expr: Expr) -> str:
        args, type_ = expr.args, _spell(expr.type)
        match expr.op:
            case Op.FIELD:
                return self._load_field(expr.detail, *args) if args else self._fields[expr.detail.name]
            case Op.VARIABLE:
                return self._held[expr.detail]
            case Op.LOAD:
                return self._define(
                    f"load {type_}, {self._pointer(expr.detail, args[0], expr.type)}, align 1"
                )
            case Op.CONVERT:
                return self._define(
                    f"{_conversion(args[0].type, expr.type)} {self._typed(args[0])} to {type_}"
                )
            case Op.VIEW:
                return self._define(f"bitcast {self._typed(args[0])} to {type_}")
            case Op.SELECT if expr.type.kind == "float" and not self._x86:
                # Between floats this may become Arm's fmaxnm, which gives NaN for a signalling one.
                bits = (each.view(ir.uint(expr.type.bits)) for each in args[1:])
                return self._value(ir.select(args[0], *bits).view(expr.type))
            case Op.SELECT:
                return self._define("select " + ", ".join(map(self._typed, args)))
            case Op.LANE | Op.VECTOR | Op.SPREAD | Op.SHUFFLE:
                return self._move_lanes(expr)
        return self._arithmetic(expr.op, *args) if expr.op in OPERATORS else self._intrinsic(expr)

    def _arithmetic(self, op: Op, left: Expr, right: Expr) -> str:
        kind = left.type.kind
        if op == Op.SHIFT_RIGHT:
            instruction = "ashr" if kind == "int" else "lshr"
        else:
            instruction = (_FLOAT_OPS if kind == "float" else _INTEGER_OPS).get(op) or _PREDICATES[kind][op]
        return self._define(f"{instruction} {self._typed(left)}, {self._value(right)}")

    def _move_lanes(self, expr: Expr) -> str:
        args, type_, lanes = expr.args, _spell(expr.type), expr.type.lanes
        if expr.op == Op.LANE:
            index = self._typed(args[1]) if args[1:] else f"i32 {expr.detail}"
            return self._define(f"extractelement {self._typed(args[0])}, {index}")
        if expr.op == Op.SHUFFLE:
            order = ", ".join(f"i32 {'undef' if lane is None else lane}" for lane in expr.detail)
            # LLVM makes a structure load only of a shuffle that has no second vector.
            is_single = all((lane or 0) < args[0].type.lanes for lane in expr.detail)
            second = f"{_spell(args[1].type)} undef" if is_single else self._typed(args[1])
            return self._define(f"shufflevector {self._typed(args[0])}, {second}, <{lanes} x i32> <{order}>")
        built = "undef"
        for lane, scalar in enumerate(args):
            built = self._define(f"insertelement {type_} {built}, {self._typed(scalar)}, i32 {lane}")
        if expr.op == Op.VECTOR:
            return built
        return self._define(f"shufflevector {type_} {built}, {type_} undef, <{lanes} x i32> zeroinitializer")

    def _load_field(self, field: Field, offset: Expr | None = None) -> str:
        start = ir.parameter("arguments") + self._offsets[field.name]
        return self._value(Memory.at(start).load(0 if offset is None else offset, field.type))

    def _address(self, memory: Memory) -> str:
        if memory.address is not None:
            return self._value(memory.address)
        if memory.index is not None:
            return self._load_field(Field(f"&{memory.name}", I64), memory.index * I64.size)
        return self._addresses.get(memory.name) or f"%{memory.name}"

    def _pointer(self, memory: Memory, offset: Expr, type_: Type) -> str:
        if memory not in self._known:
            self._known[memory] = self._define(f"inttoptr i64 {self._address(memory)} to i8*")
        byte = self._define(f"getelementptr i8, i8* {self._known[memory]}, {self._typed(offset)}")
        return f"{_spell(type_)}* " + self._define(f"bitcast i8* {byte} to {_spell(type_)}*")

    def _at(self, address: Expr, type_: Type) -> str:
        return self._pointer(Memory.at(address), ir.const(0, I64), type_)

    def _half_to_float(self, expr: Expr) -> str:
        (bits,), halves = expr.args, _spell(expr.type, "half")
        if expr.type.lanes > 1 or not self._x86:
            half = self._define(f"bitcast {self._typed(bits)} to {halves}")
            return self._define(f"fpext {halves} {half} to {_spell(expr.type)}")
        # LLVM would insert the half into a register that is in use, and so wait for all that made that.
        word = self._define(f"freeze {self._typed(bits.to(ir.U32))}")
        each = self._define(f"insertelement <4 x i32> zeroinitializer, i32 {word}, i32 0")
        half = self._define(f"bitcast <4 x i32> {each} to <8 x half>")
        wide = self._define(f"fpext <8 x half> {half} to <8 x float>")
        return self._define(f"extractelement <8 x float> {wide}, i32 0")

    def _intrinsic(self, expr: Expr) -> str:
        args, type_, halves = expr.args, _spell(expr.type), _spell(expr.type, "half")
        match expr.op:
            case Op.ADDRESS:
                return self._address(expr.detail)
            case Op.MULTIPLY_HIGH:
                return self._value((args[0].to(ir.U64) * args[1].to(ir.U64) >> 32).to(ir.U32))
            case Op.HALF_TO_FLOAT:
                return self._half_to_float(expr)
            case Op.FLOAT_TO_HALF:
                half = self._define(f"fptrunc {self._typed(args[0])} to {halves}")
                return self._define(f"bitcast {halves} {half} to {type_}")
            case Op.MULTIPLY_ADD:
                function = "llvm.fma." + f"v{expr.type.lanes}" * (expr.type.lanes > 1) + "f32"
                return self._call(function, *map(self._typed, args), result=type_)
            case Op.MULTIPLY_PAIRS:
                shorts = (self._typed(each.view(Type("int", 16))) for each in args)
                return self._call(_MULTIPLY_PAIRS[expr.type.size], *shorts, result=type_)
            case Op.PICK_BYTES:
                first, second, order = map(self._typed, args)
                return self._call("llvm.x86.avx512.vpermi2var.qi.512", first, order, second, result=type_)
            case Op.ROUND_TO_SHORT:
                return self._round_on_arm(args[0])
            case Op.CALL:
                return self._define(self._call_through(args, type_))
            case Op.ATOMIC_LOAD | Op.ATOMIC_ADD | Op.ATOMIC_EXCHANGE | Op.ATOMIC_REPLACE:
                return self._atomic(expr.op, *args)
        assert expr.op is Op.PARAMETER, f"no LLVM spelling for {expr.op}"
        return f"%{expr.detail}"

    def _atomic(self, op: Op, address: Expr, *operands: Expr) -> str:
        place, values = self._at(address, I64), ", ".join(map(self._typed, operands))
        if op is Op.ATOMIC_LOAD:
            return self._define(f"load atomic i64, {place} seq_cst, align 8")
        if op is Op.ATOMIC_REPLACE:
            outcome = self._define(f"cmpxchg {place}, {values} seq_cst seq_cst")
            return self._define(f"extractvalue {{i64, i1}} {outcome}, 1")
        return self._define(f"atomicrmw {'add' if op is Op.ATOMIC_ADD else 'xchg'} {place}, {values} seq_cst")

    def _round_on_arm(self, floats: Expr) -> str:
        """Four lanes at a time, as the two instructions take them."""
        lanes, shorts = floats.type.lanes, Type("int", 16, 4)
        parts = []
        for first in range(0, lanes, 4):
            four = (
                floats.spread(4)
                if lanes == 1
                else ir.shuffle(floats, floats, (lane % lanes for lane in range(first, first + 4)))
            )
            whole = self._call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", self._typed(four), result="<4 x i32>")
            parts.append(Expr(Op.ROUND_TO_SHORT, shorts))
            self._known[parts[-1]] = self._call(
                "llvm.aarch64.neon.sqxtn.v4i16", f"<4 x i32> {whole}", result="<4 x i16>"
            )
        joined = ir.vector(parts)
        return self._value(ir.shuffle(joined, joined, range(lanes)))

    def _effect(self, op: Op, args: Sequence[Expr]) -> None:
        match op:
            case Op.PREFETCH:
                # For reading, into the second level: lines that wait in the first push out those in use.
                self._call("llvm.prefetch.p0i8", self._at(args[0], ir.U8), "i32 0", "i32 2", "i32 1")
            case Op.CALL:
                self._emit(self._call_through(args, "void"))
            case Op.PAUSE:
                self._call(*(["llvm.x86.sse2.pause"] if self._x86 else ["llvm.aarch64.isb", "i32 15"]))
            case Op.STORE_FENCE if self._x86:
                self._call("llvm.x86.sse.sfence")
            case Op.RESET_FLOAT_MODE if self._x86:
                self._call("llvm.x86.sse.stmxcsr", self._at(args[0], ir.U8))
                self._emit(f"store i32 {_DEFAULT_MXCSR}, {self._at(args[0] + 4, ir.U32)}")
                self._call("llvm.x86.sse.ldmxcsr", self._at(args[0] + 4, ir.U8))
            case Op.RESTORE_FLOAT_MODE if self._x86:
                self._call("llvm.x86.sse.ldmxcsr", self._at(args[0], ir.U8))
            case Op.RESET_FLOAT_MODE:
                mode = self._call("llvm.aarch64.get.fpcr", result="i64")
                self._emit(f"store i64 {mode}, {self._at(args[0], I64)}")
                self._call("llvm.aarch64.set.fpcr", "i64 0")
            case Op.RESTORE_FLOAT_MODE:
                self._call("llvm.aarch64.set.fpcr", self._typed(Memory.at(args[0]).load(0, I64)))
            case _:
                # Arm orders its streaming stores like any others.
                assert op is Op.STORE_FENCE, f"no LLVM spelling for {op}"

    def _call_through(self, args: Sequence[Expr], result: str) -> str:
        """The first argument is the function's address."""
        signature = f"{result} ({', '.join(_spell(arg.type) for arg in args[1:])})"
        function = self._define(f"inttoptr {self._typed(args[0])} to {signature}*")
        return f"call {result} {function}({', '.join(map(self._typed, args[1:]))})"

    def _call(self, function: str, *typed_args: str, result: str = "void") -> str:
        types = ", ".join(
            arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in typed_args
        )
        self._declarations.add(f"declare {result} @{function}({types})")
        call = f"call {result} @{function}({', '.join(typed_args)})"
        if result != "void":
            return self._define(call)
        self._emit(call)
        return ""
