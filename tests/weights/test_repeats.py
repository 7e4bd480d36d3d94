"""From its third call on, a layer of PyTorch's CUDA tensors takes a quicker way. Nothing else may change."""

import json
import threading

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.internals import launches
from tests.weights import formats
from tests.weights.oracles import as_numpy, as_torch
from tests.weights.reference import assert_tensors, weight

pytestmark = pytest.mark.usefixtures("cuda_torch")

quantize, dequantize, repack = rs.weights.quantize, rs.weights.dequantize, rs.weights.repack
STATE = "weight.quant_state.bitsandbytes__nf4"


def on_gpu(values):
    return as_torch(values.copy()).cuda()


def warmed(call):
    for _ in range(3):
        with launches() as usual_way:
            result = call()
    assert not usual_way
    return result


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("scheme", "symmetric"),
    [("mxfp4", True), ("nvfp4_ct", True), ("gptq", True), ("awq", False), ("ct_int4", False), ("q5_0", True)],
)
def test_each_layer_gets_its_own_results(scheme, symmetric):
    weights = [weight(16, 1024, "bfloat16", seed) for seed in range(4)]
    layers = [quantize(on_gpu(w), scheme, symmetric=symmetric) for w in weights]
    values = [dequantize(layer, scheme) for layer in layers]
    warmed(lambda: dequantize(quantize(on_gpu(weights[0]), scheme, symmetric=symmetric), scheme))
    for w, layer, read in zip(weights, layers, values, strict=True):
        expected = quantize(w, scheme, symmetric=symmetric)
        assert list(layer) == list(expected)
        assert_tensors(layer, expected, as_numpy)
        oracle.assert_same(as_numpy(read), dequantize(expected, scheme))


def test_repacking():
    tensors = quantize(weight(16, 256), "gptq") | {"bias": np.ones(16, np.float16)}
    layer = {key: on_gpu(each) for key, each in tensors.items()}
    assert_tensors(warmed(lambda: repack(layer, "gptq", "awq")), repack(tensors, "gptq", "awq"), as_numpy)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4_ct"])
def test_a_nan_is_still_refused(scheme):
    w = on_gpu(weight(16, 256))
    expected = {key: as_numpy(each) for key, each in warmed(lambda: quantize(w, scheme)).items()}
    spoilt = w.clone()
    spoilt[9, 3] = np.nan
    with pytest.raises(rs.ArgumentError, match="group 0 of output 9"):
        quantize(spoilt, scheme)
    assert_tensors(quantize(w, scheme), expected, as_numpy)


def test_an_activation_order_is_still_followed():
    tensors = quantize(weight(16, 256), "gptq")
    layer = {key: on_gpu(each) for key, each in tensors.items()}
    warmed(lambda: dequantize(layer, "gptq"))
    layer["g_idx"] = on_gpu(order := tensors["g_idx"][::-1])
    oracle.assert_same(as_numpy(dequantize(layer, "gptq")), dequantize(tensors | {"g_idx": order}, "gptq"))


def test_tensors_that_only_look_alike(cuda_torch):
    w = weight(64, 64)
    x = on_gpu(w)
    warmed(lambda: quantize(x, "q8_0"))
    shifted = on_gpu(np.append(np.float32(0), w))[1:].view(64, 64)
    for other, values in ((x.T, w.T), (shifted, w), (cuda_torch._neg_view(x), -w)):
        for _ in range(3):
            assert_tensors(quantize(other, "q8_0"), quantize(values, "q8_0"), as_numpy)


@pytest.mark.parametrize("place", [np.copy, as_torch, on_gpu])
def test_settings_in_a_tensor_are_read_each_time(place):
    tensors = formats.tensors_of("nf4_double")
    state, layer = json.loads(tensors[STATE].tobytes()), {key: on_gpu(each) for key, each in tensors.items()}
    for offset in (0.25, 0.25, 0.25, 0.75, 0.75, 0.75):
        text = np.frombuffer(json.dumps(state | {"nested_offset": offset}).encode(), np.uint8).copy()
        result = dequantize(layer | {STATE: place(text)}, "nf4")
        oracle.assert_same(as_numpy(result), dequantize(tensors | {STATE: text}, "nf4"))


def test_other_streams_threads_and_graphs(cuda_torch):
    torch, w = cuda_torch, weight(16, 256)
    x, expected, results = on_gpu(w), quantize(w, "nvfp4_ct"), []
    layer = warmed(lambda: quantize(x, "nvfp4_ct"))
    warmed(lambda: dequantize(layer, "nvfp4_ct"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results.append(quantize(x, "nvfp4_ct"))
    (thread := threading.Thread(target=lambda: results.append(quantize(x, "nvfp4_ct")))).start()
    thread.join()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values = dequantize(layer, "nvfp4_ct")
    graph.replay()
    torch.cuda.synchronize()
    assert len(results) == 2
    for each in results:
        assert_tensors(each, expected, as_numpy)
    oracle.assert_same(as_numpy(values), dequantize(expected, "nvfp4_ct"))
