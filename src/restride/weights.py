"""Quantise, dequantise, repack and shard the weights of linear layers, as other engines store them.

    tensors = rs.weights.quantize(w, "gptq", group=128)     # w is [N outputs, K inputs]
    tensors = rs.weights.repack(tensors, "gptq", "awq")
    halves = rs.weights.split(tensors, "awq", 2, axis="K")
    w = rs.weights.dequantize(tensors, "awq")

The schemes are those of GPTQ, AWQ, ONNX Runtime, compressed-tensors, FP8, MX, NVFP4, bitsandbytes, MLX and GGUF;
the error for an unknown one lists their names. Results are new arrays of the weight's library, on its device.
"""

from restride._weights import concat, dequantize, quantize, repack, split

__all__ = ["concat", "dequantize", "quantize", "repack", "split"]


def __dir__() -> list[str]:
    return __all__
