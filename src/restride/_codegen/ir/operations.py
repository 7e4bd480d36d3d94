"""All that an expression or an effect can be."""

from enum import StrEnum, auto


class Op(StrEnum):
    # Leaves. The expression's detail says which.
    CONST = auto()
    FIELD = auto()
    PARAMETER = auto()
    VARIABLE = auto()
    COUNTER = auto()

    ADD = "+"
    SUBTRACT = "-"
    MULTIPLY = "*"
    DIVIDE = "/"
    AND = "&"
    OR = "|"
    XOR = "^"
    SHIFT_LEFT = "<<"
    SHIFT_RIGHT = ">>"
    LESS = "<"
    AT_MOST = "<="
    EQUAL = "=="
    DIFFERENT = "!="

    SELECT = auto()
    CONVERT = auto()
    VIEW = auto()

    LANE = auto()
    VECTOR = auto()
    SPREAD = auto()
    SHUFFLE = auto()

    LOAD = auto()

    # Intrinsics, which each renderer spells in its own way.
    MULTIPLY_HIGH = auto()
    MULTIPLY_ADD = auto()
    HALF_TO_FLOAT = auto()
    FLOAT_TO_HALF = auto()
    FLOAT_TO_BFLOAT = auto()
    FLOATS_TO_E4M3 = auto()
    """Two of them, saturated, to the low and the high byte of a uint16."""
    ROUND_TO_SHORT = auto()
    """To the nearest int16, clamped; NaN gives 0."""
    ROUND_TO_INT8 = auto()
    ROUND_TO_UINT8 = auto()
    """These two do the same for a byte, and give an int16."""

    # Intrinsics and effects of a GPU.
    THREAD = auto()
    THREADS = auto()
    GROUP = auto()
    BARRIER = auto()
    COPY_TO_SHARED = auto()
    COPY_AND_KEEP = auto()
    """The same, and the cache is asked to drop those lines last,"""
    RELEASE = auto()
    """until this is done to them."""
    WAIT_FOR_COPIES = auto()
    READ_FLOAT = auto()
    READ_INT = auto()
    READ_UINT = auto()
    WRITE_FLOAT = auto()
    WRITE_INT = auto()
    WRITE_UINT = auto()

    # Intrinsics and effects of a CPU.
    ADDRESS = auto()
    MULTIPLY_PAIRS = auto()
    """Each 32-bit lane holds two int16, and gives the sum of their two products."""
    PICK_BYTES = auto()
    """From two vectors laid end to end, by the bytes of a third, which count round and round."""
    ATOMIC_LOAD = auto()
    ATOMIC_ADD = auto()
    ATOMIC_EXCHANGE = auto()
    ATOMIC_REPLACE = auto()
    CALL = auto()
    PREFETCH = auto()
    PAUSE = auto()
    STORE_FENCE = auto()
    RESET_FLOAT_MODE = auto()
    """To IEEE 754's defaults. The old mode is kept in the 8 bytes at an address."""
    RESTORE_FLOAT_MODE = auto()


COMPARISONS = frozenset([Op.LESS, Op.AT_MOST, Op.EQUAL, Op.DIFFERENT])
OPERATORS = frozenset(op for op in Op if not op.isidentifier())
"""Those that stand between two values, as in C."""
