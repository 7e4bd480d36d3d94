"""A small typed language for kernels: pure expressions, and the statements that order them."""

from restride._codegen.ir.expressions import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Expr,
    Memory,
    Type,
    address_of,
    all_of,
    any_lane,
    const,
    instructions,
    intrinsic,
    iota,
    maximum,
    minimum,
    parameter,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.ir.operations import COMPARISONS, OPERATORS, Op
from restride._codegen.ir.printer import print_kernel
from restride._codegen.ir.rewriting import expressions_in, specialised, streaming
from restride._codegen.ir.splitting import split
from restride._codegen.ir.statements import (
    Assign,
    Block,
    Builder,
    Declare,
    Effect,
    Field,
    For,
    If,
    Kernel,
    Let,
    Statement,
    Store,
    Variable,
    While,
)

__all__ = [
    "BOOL", "COMPARISONS", "F32", "F64", "I32", "I64", "OPERATORS", "U8", "U16", "U32", "U64",
    "Assign", "Block", "Builder", "Declare", "Effect", "Expr", "Field", "For", "If", "Kernel", "Let", "Memory",
    "Op", "Statement", "Store", "Type", "Variable", "While",
    "address_of", "all_of", "any_lane", "const", "expressions_in",
    "instructions", "intrinsic", "iota", "maximum", "minimum", "parameter", "print_kernel",
    "select", "shuffle", "specialised", "split", "streaming", "uint", "vector",
]  # fmt: skip
