"""Quantise, dequantise and repack the weights of linear layers, as other engines store them.

    tensors = rs.weights.quantize(w, "gptq", group=128)     # w is [N outputs, K inputs]
    tensors = rs.weights.repack(tensors, "gptq", "awq")
    w = rs.weights.dequantize(tensors, "awq")

The schemes are gptq, gptq_v2, awq, matmulnbits, q4_0 and q8_0. Results are new arrays of the weight's library,
on its device.
"""

from restride._weights import dequantize, quantize, repack

__all__ = ["dequantize", "quantize", "repack"]


def __dir__() -> list[str]:
    return __all__
