"""Against the gguf package and ONNX Runtime."""

import numpy as np
import pytest
from safetensors import safe_open

import restride as rs
from tests.plan.test_quant import near_ties
from tests.support import oracle
from tests.support.backends import need, unavailable
from tests.support.tensors import raw
from tests.weights.reference import GGUF, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")


def hard_for_gguf(dtype):
    """Besides the usual: products next to a tie of either type, and scales whose inverse overflows."""
    w, rng = weight(64, 256, "float32"), np.random.default_rng(0)
    for row, peak in zip(w[8:40], [8, 127] * 16, strict=True):
        step = rng.choice([1, rng.uniform(0.01, 2)])
        row[:] = rng.choice(near_ties(np.float32([step]), range(-peak, peak))[0], len(row))
        row[::32] = peak * step
    w[40] *= 1e-39
    w[41] *= 1e-37
    return w.astype(oracle.numpy_dtype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scheme", GGUF)
def test_gguf_byte_for_byte(backend, scheme, dtype):
    gguf = need("gguf")
    w, kind = hard_for_gguf(dtype), gguf.GGMLQuantizationType[scheme.upper()]
    with np.errstate(all="ignore"):
        blocks = gguf.quants.quantize(w, kind)
    oracle.assert_same(backend.get(rs.weights.quantize(backend.put(w), scheme)["blocks"]), blocks)
    result = rs.weights.dequantize({"blocks": backend.put(blocks)}, scheme)
    oracle.assert_same(backend.get(result), gguf.quants.dequantize(blocks, kind))


def run_onnx(nodes, x, constants):
    """A graph from the float32 input "x" to the float32 output "y"."""
    onnx, runtime = need("onnx"), need("onnxruntime")
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    tensors = [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = onnx.helper.make_graph(nodes, "test", *ends, tensors)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize("block", [{}, {"N": 1}, {"N": 1, "K": 32}], ids=["tensor", "axis", "block"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint4", "int4"])
def test_quantize_linear_near_ties(backend, dtype, block):
    if backend.compiles_slowly and dtype != "int4":
        pytest.skip("this device compiles slowly, so it takes one dtype")
    onnx, rng, sizes = need("onnx"), np.random.default_rng(0), {"N": 40, "K": 331}
    shape = [-(-sizes[axis] // extent) for axis, extent in block.items()]
    scales = np.asarray(rng.uniform(0.01, 3, shape), np.float32)
    zero_points = np.asarray(rng.integers(0, 8, shape), np.int8)
    reach = 20 if dtype in oracle.PACKED else 260
    ties = (rng.integers(-reach, reach, (40, 331)) + 0.5) * oracle.per_element(scales, block, sizes)
    x = (ties.astype(np.float32).view(np.int32) + rng.integers(-2, 3, ties.shape, np.int32)).view(np.float32)

    options = {"axis": 1, "block_size": 32} if "K" in block else {"axis": 0}
    nodes = [
        onnx.helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **options),
        onnx.helper.make_node("DequantizeLinear", ["codes", "one"], ["y"]),
    ]
    constants = {
        "scale": scales,
        "zero": zero_points.astype(oracle.numpy_dtype(dtype)),
        "one": np.ones((), "f4"),
    }
    codes = run_onnx(nodes, x, constants).astype(oracle.numpy_dtype(dtype))
    result = backend.convert(x, "NK", rs.Format("NK", dtype, quant=rs.Quant(scales, zero_points, block)))
    oracle.assert_same(raw(result), raw(oracle.pack_bits(codes) if dtype in oracle.PACKED else codes))


def matmul_n_bits(x, tensors):
    n, _, group_bytes = tensors["qweight"].shape
    sizes = {"K": x.shape[1], "N": n, "bits": 4, "block_size": 2 * group_bytes}
    inputs = ["x", "qweight", "scales", "qzeros"]
    node = need("onnx").helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **sizes)
    return run_onnx([node], x, tensors)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("k", "group"), [(96, 32), (75, 16), (300, 128)])
def test_onnx_runtime_reads_back_the_dequantised_weight(k, group, symmetric):
    tensors = rs.weights.quantize(weight(11, k), "matmulnbits", group=group, symmetric=symmetric)
    expected = rs.weights.dequantize(tensors, "matmulnbits", k=k)
    np.testing.assert_allclose(
        matmul_n_bits(np.eye(k, dtype="f4"), tensors).T, expected, rtol=1e-6, atol=1e-6
    )


def test_onnx_runtime_reads_float_zero_points_alike():
    tensors = rs.weights.quantize(weight(11, 75), "matmulnbits")
    tensors["qzeros"] = np.random.default_rng(0).uniform(0, 15, tensors["scales"].shape).astype(np.float32)
    expected = matmul_n_bits(np.eye(75, dtype="f4"), tensors).T
    np.testing.assert_allclose(
        rs.weights.dequantize(tensors, "matmulnbits", k=75), expected, rtol=1e-6, atol=1e-6
    )


def test_the_linear_layers_of_distilgpt2_run_in_onnx_runtime():
    hub = need("huggingface_hub")
    try:
        path = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        unavailable("network", f"distilbert/distilgpt2 cannot be downloaded: {error}")
    with safe_open(path, "numpy") as model:
        names = [name for name in model.keys() if ".c_" in name and name.endswith(".weight")]  # noqa: SIM118
        assert len(names) == 24
        for index, name in enumerate(names):
            # GPT-2 stores its weights as [K, N].
            w = model.get_tensor(name).T
            tensors = rs.weights.quantize(w, "matmulnbits", symmetric=index % 3 == 0)
            restored = rs.weights.dequantize(tensors, "matmulnbits", k=w.shape[1])
            assert np.linalg.norm(restored - w) < 0.15 * np.linalg.norm(w), name
            x = np.random.default_rng(index).standard_normal((3, w.shape[1]), np.float32)
            np.testing.assert_allclose(
                matmul_n_bits(x, tensors), x @ restored.T, atol=2e-4, rtol=1e-4, err_msg=name
            )
