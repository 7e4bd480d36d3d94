"""Linear layers as other engines store them. `restride.weights` has the public names."""

from restride._weights.api import dequantize, quantize, quantize_under, read_examined, repack
from restride._weights.examining import Findings, Stored15, examine, gather
from restride._weights.layer import specs_of
from restride._weights.passes import has_overall_field
from restride._weights.quantising import QuantizeTask
from restride._weights.schemes import SCHEMES, find_scheme
from restride._weights.schemes.declaration import FLOAT, WHOLE, Field, Layer, Scheme
from restride._weights.schemes.floats import COMPRESSED
from restride._weights.schemes.integers import G_IDX
from restride._weights.shards import concat, split

__all__ = [
    "COMPRESSED", "FLOAT", "G_IDX", "SCHEMES", "WHOLE", "Field", "Findings", "Layer", "QuantizeTask", "Scheme",
    "Stored15", "concat", "dequantize", "examine", "find_scheme", "gather", "has_overall_field", "quantize",
    "quantize_under", "read_examined", "repack", "specs_of", "split",
]  # fmt: skip
