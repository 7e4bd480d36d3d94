"""Linear layers as other engines store them. `restride.weights` has the public names."""

from restride._weights.api import dequantize, quantize, repack
from restride._weights.examining import Findings, examine
from restride._weights.schemes import G_IDX, QWEIGHT, QZEROS, SCALES, SCHEMES

__all__ = [
    "G_IDX", "QWEIGHT", "QZEROS", "SCALES", "SCHEMES", "Findings", "dequantize", "examine", "quantize", "repack",
]  # fmt: skip
