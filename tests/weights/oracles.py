"""Each format's own library. A function takes a PyTorch weight, and gives its tensors and a function for its values."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import oracle
from tests.support.backends import need


def library(module):
    with pytest.MonkeyPatch.context() as patch:
        if module.startswith("bitsandbytes"):
            # With that package in reach, importing it asks the model hub for a kernel.
            patch.setitem(sys.modules, "kernels", None)
        return need(module, "oracles")


def as_torch(values):
    torch = need("torch")
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))


def as_numpy(tensor):
    torch = need("torch")
    raw = tensor.detach().cpu().contiguous().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return raw.numpy().view(oracle.numpy_dtype(str(tensor.dtype).removeprefix("torch.")))


def compressed_tensors(format_, w, **settings):
    quantization, torch = library("compressed_tensors.quantization"), need("torch")
    helpers = library("compressed_tensors.quantization.utils")
    if "scale_dtype" in settings:
        settings["scale_dtype"] = getattr(torch, settings["scale_dtype"])
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    (n, k), state = w.shape, {"weight": w}
    if arguments.strategy == "block":
        padded = torch.nn.functional.pad(w, (0, -k % 128, 0, -n % 128))
        groups = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    else:
        groups = w.view(1, -1) if arguments.strategy == "tensor" else w.view(n, -1, arguments.group_size or k)
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = helpers.generate_gparam(w.min(), w.max())
    state["weight_scale"], state["weight_zero_point"] = helpers.calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale")
    )
    compressor = library("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(format_)
    tensors = compressor.compress(state, scheme)
    return tensors, lambda: compressor.decompress(tensors, scheme)["weight"]


def transformers_fp8(w):
    fp8 = need("transformers.integrations.finegrained_fp8")
    quantizer = SimpleNamespace(
        quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    )
    codes, scales = fp8.Fp8Quantize(quantizer).convert({"layer.weight": w}).values()
    tensors = {"weight": codes, "weight_scale_inv": scales}
    return tensors, lambda: fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, w.dtype)


def torchao(bits, w):
    mx, torch = library("torchao.prototype.mx_formats.mx_tensor"), need("torch")
    element = torch.float8_e4m3fn if bits == 8 else torch.float4_e2m1fn_x2
    # It takes no float16, but computes in float32 anyway.
    scales, codes = mx.to_mx(w.float() if w.dtype == torch.float16 else w, element, 32)
    exponents = scales.view(torch.uint8)
    tensors = {"weight": codes, "weight_scale": exponents}
    if bits == 4:
        tensors = {"blocks": codes.view(torch.uint8).view(len(w), -1, 16), "scales": exponents}
    wide = torch.float32 if w.dtype == torch.float16 else w.dtype
    return tensors, lambda: mx.to_dtype(codes, scales, element, 32, wide)


def modelopt(w):
    quantised = library("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, overall = quantised.quantize(w, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    return tensors, lambda: packed.dequantize(
        w.dtype, scale=scales, double_scale=overall, block_sizes={-1: 16}
    )


def mlx(bits, w):
    mx, torch = library("mlx.core"), need("torch")

    def returned(array):
        raw = np.array(array.view(mx.int32 if array.itemsize == 4 else mx.int16))
        return torch.from_numpy(raw).view(getattr(torch, str(array.dtype).rpartition(".")[2]))

    parts = mx.quantize(
        mx.array(as_numpy(w).view(f"i{w.element_size()}")).view(getattr(mx, str(w.dtype)[6:])), 64, bits
    )
    tensors = dict(zip(("weight", "scales", "biases"), map(returned, parts), strict=True))
    return tensors, lambda: returned(mx.dequantize(*parts, 64, bits))


def gguf(name, w):
    package, torch = need("gguf"), need("torch")
    kind = package.GGMLQuantizationType[name]
    blocks = package.quantize(w.float().numpy(), kind)
    return {"blocks": torch.from_numpy(blocks)}, lambda: torch.from_numpy(package.dequantize(blocks, kind))


def gguf_values(scheme, blocks):
    package = need("gguf")
    return package.dequantize(blocks, package.GGMLQuantizationType[scheme.removesuffix("_gguf").upper()])


_FP8 = partial(compressed_tensors, "float-quantized", num_bits=8, type="float")
_INT4 = partial(
    compressed_tensors, "pack-quantized", num_bits=4, type="int", strategy="group", group_size=128
)
_FP4 = {"num_bits": 4, "type": "float"}
QUANTISERS = {
    "fp8_tensor": partial(_FP8, strategy="tensor"),
    "fp8_channel": partial(_FP8, strategy="channel"),
    "fp8_block": transformers_fp8,
    "fp8_block_ct": partial(_FP8, strategy="block", block_structure=[128, 128]),
    "ct_int4": _INT4,
    "ct_int4 asymmetric": partial(_INT4, symmetric=False),
    "mxfp4": partial(torchao, 4),
    "mxfp8": partial(torchao, 8),
    "mxfp4_ct": partial(
        compressed_tensors, "mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32, scale_dtype="uint8"
    ),
    "nvfp4_ct": partial(
        compressed_tensors, "nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16,
        scale_dtype="float8_e4m3fn",
    ),
    "nvfp4_modelopt": modelopt,
    "mlx4": partial(mlx, 4),
    "mlx8": partial(mlx, 8),
    **{name: partial(gguf, name.upper()) for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")},
    "mxfp4_gguf": partial(gguf, "MXFP4"),
}  # fmt: skip


def bitsandbytes(w, *, is_double):
    functional = library("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(w, blocksize=64, quant_type="nf4", compress_statistics=is_double)
    tensors = {"weight": codes} | {
        f"weight.{key}": values for key, values in state.as_dict(packed=True).items()
    }
    # On some CPUs its own cast to float16 differs from the one on CUDA, so PyTorch casts.
    state.dtype = need("torch").float32
    return tensors, lambda: functional.dequantize_4bit(codes, state).to(w.dtype)


def bitsandbytes_reader(tensors, device):
    functional = library("bitsandbytes.functional")
    state = {key: as_torch(each) for key, each in tensors.items()}
    codes = state.pop("weight").to(device)
    return partial(functional.dequantize_4bit, codes, functional.QuantState.from_dict(state, device))
