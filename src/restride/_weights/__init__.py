"""Linear layers as other engines store them. `restride.weights` has the public names."""

from restride._weights.api import dequantize, quantize, read_examined, repack
from restride._weights.examining import Findings, Stored15, examine, gather
from restride._weights.layer import specs_of
from restride._weights.quantising import QuantizeTask, check_writes
from restride._weights.schemes import SCHEMES, find_scheme
from restride._weights.schemes.declaration import WHOLE, Layer, Scheme

__all__ = [
    "SCHEMES", "WHOLE", "Findings", "Layer", "QuantizeTask", "Scheme", "Stored15",
    "check_writes", "dequantize", "examine", "find_scheme", "gather", "quantize", "read_examined", "repack", "specs_of",
]  # fmt: skip
