"""The libraries of gptq, awq and matmulnbits, to race. They round in their own ways, so they are no oracles.

A quantiser takes a PyTorch weight, and a reader restride's tensors. Each gives a call, whose result is the tensors or
the weight.
"""

from functools import partial

import numpy as np

from tests.support.backends import need
from tests.weights.oracles import library

_GROUP, _BLOCK = 128, 32


def _gptqmodel(module):
    # GPTQModel would import it in the way that asks the model hub for a kernel.
    library("bitsandbytes")
    return need(f"gptqmodel.{module}", "gptqmodel")


def _layer(scheme, bits, n, k):
    if scheme == "awq":
        return _gptqmodel("nn_modules.qlinear.torch_awq").AwqTorchLinear(bits, _GROUP, True, False, k, n)
    return _gptqmodel("nn_modules.qlinear.torch").TorchLinear(bits, _GROUP, True, False, k, n)


def _gptqmodel_quantiser(scheme, w):
    """Its scales are found for all groups at once, which is quicker than its own loop."""
    torch, (n, k) = need("torch"), w.shape
    config = _gptqmodel("quantization").QuantizeConfig(bits=4, group_size=_GROUP, sym=True)
    quantiser, layer = _gptqmodel("quantization.quantizer").Quantizer(config), _layer(scheme, 4, n, k)
    quantiser.configure(perchannel=True)
    linear, groups = torch.nn.Linear(k, n, bias=False, device="meta"), w.view(-1, _GROUP)
    order = torch.arange(k, dtype=torch.int32, device=w.device) // _GROUP
    pack = layer.pack_gpu if w.is_cuda and scheme != "awq" else layer.pack

    def call():
        quantiser.find_params(groups, weight=True)
        linear.weight = torch.nn.Parameter(quantiser.quantize(groups).view(n, k), requires_grad=False)
        pack(linear, quantiser.scale.view(n, -1), quantiser.zero.view(n, -1), order)
        return {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}

    return call


def _gptq_reader(tensors):
    """The layer compiles its own reader, and leaves the result transposed."""
    (words, n), k = tensors["qweight"].shape, len(tensors["scales"]) * _GROUP
    layer = _layer("gptq_v2", 32 * words // k, n, k).to(tensors["scales"].device).eval()
    layer.load_state_dict(tensors, strict=False)
    layer.post_init()
    return lambda: layer.dequantize_weight().T


def _awq_reader(tensors):
    dequantize = _gptqmodel("quantization.awq.utils.packing_utils").dequantize_gemm
    return lambda: dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, _GROUP).T


def _onnxruntime_quantiser(w):
    """It gets its weight as it likes it, transposed."""
    quantize, (n, k) = need("onnxruntime.capi._pybind_state").quantize_matmul_4bits, w.shape
    columns, groups = w.T.contiguous().numpy(), k // _BLOCK

    def call():
        codes, zeros = np.zeros((n, groups, _BLOCK // 2), np.uint8), np.zeros((n, groups // 2), np.uint8)
        scales = np.zeros((n, groups), columns.dtype)
        quantize(codes, columns, scales, zeros, _BLOCK, n, k, True)
        return {"qweight": need("torch").from_numpy(codes), "scales": need("torch").from_numpy(scales)}

    return call


def _onnxruntime_reader(tensors):
    """MatMulNBits gives only products, but DequantizeLinear reads the same bytes."""
    onnx, codes, scales = need("onnx"), tensors["qweight"].numpy(), tensors["scales"].numpy()
    helper, (n, groups), types = onnx.helper, scales.shape, onnx.TensorProto
    constants = [
        helper.make_tensor("q", types.UINT4, (n, groups * _BLOCK), codes.tobytes(), raw=True),
        helper.make_tensor("zeros", types.UINT4, (n, groups), b"\x88" * (scales.size // 2), raw=True),
    ]
    node = helper.make_node("DequantizeLinear", ["q", "scales", "zeros"], ["w"], axis=1, block_size=_BLOCK)
    given, made = ([helper.make_tensor_value_info(name, types.FLOAT16, None)] for name in ("scales", "w"))
    graph = helper.make_graph([node], "dequantize", given, made, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    session = need("onnxruntime").InferenceSession(model.SerializeToString())
    return lambda: need("torch").from_numpy(session.run(None, {"scales": scales})[0])


QUANTISERS = {
    "gptq_v2": partial(_gptqmodel_quantiser, "gptq_v2"),
    "awq": partial(_gptqmodel_quantiser, "awq"),
    "matmulnbits": _onnxruntime_quantiser,
}
READERS = {"gptq_v2": _gptq_reader, "awq": _awq_reader, "matmulnbits": _onnxruntime_reader}
