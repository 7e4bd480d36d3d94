"""The fourth step: finding the program for a call, binding the call's arrays to it, and running it.

Tensors, frames and weights all come through here. Each says what it wants as a `Task`.
"""

from restride._plan.cache import find_program
from restride._plan.compiled import Compiled
from restride._plan.conversions import (
    ConvertTask,
    Options,
    convert,
    convert_numpy,
    describe_on_host,
    permutation,
    read_call,
    view_of_out,
)
from restride._plan.devices import choose_devices, stream_or_queue
from restride._plan.ids import Indexes
from restride._plan.indexed import convert_indexed
from restride._plan.mapped_files import mapped_file
from restride._plan.operands import Operands, host_array, host_bytes, host_values
from restride._plan.overlap import Footprint, check_apart
from restride._plan.quantising import QuantizeOptions, quantize
from restride._plan.repeats import RepeatableCall
from restride._plan.running import AlarmError, run
from restride._plan.task import Task, Types
from restride._plan.vmapped import Prepared, convert_vmapped, prepare_vmapped

__all__ = [
    "AlarmError",
    "Compiled",
    "ConvertTask",
    "Footprint",
    "Indexes",
    "Operands",
    "Options",
    "Prepared",
    "QuantizeOptions",
    "RepeatableCall",
    "Task",
    "Types",
    "check_apart",
    "choose_devices",
    "convert",
    "convert_indexed",
    "convert_numpy",
    "convert_vmapped",
    "describe_on_host",
    "find_program",
    "host_array",
    "host_bytes",
    "host_values",
    "mapped_file",
    "permutation",
    "prepare_vmapped",
    "quantize",
    "read_call",
    "run",
    "stream_or_queue",
    "view_of_out",
]  # fmt: skip
