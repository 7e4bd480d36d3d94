"""Kernels that read and write quantised weights, made from the declaration of a scheme.

A weight is rows of inputs. Each field of a scheme is a `Slot`: so many bits for each weight, each group or each
expert, in a tensor of its own or within records. A kernel walks the rows a *span* at a time, which is some
neighbours that a CPU holds in vectors and a GPU's thread in its registers.
"""

from restride._codegen.lower.records.decoding import Decode
from restride._codegen.lower.records.encoding import Encode
from restride._codegen.lower.records.loader import AHEAD
from restride._codegen.lower.records.maths import (
    Fields,
    Fitted,
    Group,
    Levels,
    Maths,
    Rounding,
    Statistic,
    Terms,
)
from restride._codegen.lower.records.measuring import Peaks
from restride._codegen.lower.records.reader import CODE_FIELDS, StoredFields
from restride._codegen.lower.records.slots import EXPERT, GROUP, TABLE, Slot
from restride._codegen.lower.records.sweep import USUAL_GROUPS, Extents, Sweep
from restride._codegen.lower.records.transcoding import FAULT, Transcode, WrittenFields
from restride._codegen.lower.records.verifying import Verify
from restride._codegen.lower.schedule import SweepWork

__all__ = [
    "AHEAD", "CODE_FIELDS", "EXPERT", "FAULT", "GROUP", "TABLE", "USUAL_GROUPS", "Decode", "Encode", "Extents",
    "Fields", "Fitted", "Group", "Levels", "Maths", "Peaks", "Rounding", "Slot", "Statistic", "StoredFields",
    "Sweep", "SweepWork", "Terms", "Transcode", "Verify", "WrittenFields",
]  # fmt: skip
