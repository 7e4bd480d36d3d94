"""Results are arrays of the weight's library, on its device."""

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need
from tests.weights.reference import GGUF, GROUPED, Quantised, assert_tensors, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

quantize, dequantize, repack = rs.weights.quantize, rs.weights.dequantize, rs.weights.repack
each_scheme = pytest.mark.parametrize("scheme", [*GROUPED, *GGUF])


def check_round_trip(scheme, put, get):
    """`get` also checks that an array is of the right kind."""
    w, options = weight(dtype="float16"), {"group": 32, "symmetric": scheme in GGUF}
    expected, tensors = quantize(w, scheme, **options), quantize(put(w), scheme, **options)
    assert_tensors(tensors, expected, get)
    oracle.assert_same(get(dequantize(tensors, scheme, k=256)), dequantize(expected, scheme, k=256))
    other = scheme if scheme == "q8_0" else "gptq_v2"
    assert_tensors(repack(tensors, scheme, other, k=256), repack(expected, scheme, other, k=256), get)


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    return (
        request.getfixturevalue("cuda_torch") if request.param == "cuda" else need("torch")
    ), request.param


@each_scheme
def test_pytorch(torch_device, scheme):
    torch, device = torch_device

    def get(tensor):
        assert tensor.device.type == device
        assert tensor.is_contiguous()
        return tensor.cpu().numpy()

    check_round_trip(scheme, lambda w: torch.nn.Parameter(torch.from_numpy(w).to(device)), get)


def test_pytorch_slices_and_bfloat16(torch_device):
    torch, device = torch_device
    w = torch.from_numpy(weight()).to(device, torch.bfloat16)
    assert quantize(w, "matmulnbits")["scales"].dtype == torch.bfloat16
    blocks = quantize(w, "q4_0")["blocks"]
    assert torch.equal(quantize(w[3:, 64:], "q4_0")["blocks"], blocks[3:, 36:])
    whole = dequantize({"blocks": blocks}, "q4_0", dtype=torch.bfloat16)
    for rows, first in [(slice(3, None), 0), (slice(None, None, 2), 1)]:
        part = dequantize({"blocks": blocks[rows, 18 * first :]}, "q4_0", dtype=torch.bfloat16)
        assert torch.equal(part, whole[rows, 32 * first :])


def test_work_follows_pytorchs_current_stream(cuda_torch):
    torch, w = cuda_torch, weight(64, 1024)
    on_gpu, late = torch.from_numpy(w).cuda(), torch.zeros(w.shape, device="cuda")
    quantize(on_gpu, "awq")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(on_gpu)
        assert_tensors(quantize(late, "awq"), quantize(w, "awq"), lambda tensor: tensor.cpu().numpy())


@each_scheme
def test_cupy(cupy, scheme):
    check_round_trip(scheme, cupy.asarray, lambda array: array.get())


def test_jax_arrays_give_numpy_ones():
    jax = need("jax")
    w = jax.device_put(weight(), jax.devices("cpu")[0])
    assert_tensors(quantize(w, "q4_0"), quantize(weight(), "q4_0"), lambda array: array)


def test_small_tensors_may_stay_on_the_host(gpu):
    layer = Quantised.random()
    tensors = layer.packed("gptq") | {"qweight": gpu.put(layer.packed("gptq")["qweight"])}
    oracle.assert_same(gpu.get(dequantize(tensors, "gptq")), layer.dense())
    assert_tensors(repack(tensors, "gptq", "awq"), layer.packed("awq"), gpu.get)


def test_read_only_and_mapped_tensors(tmp_path):
    layer = Quantised.random(zero_points=(8, 8))
    np.save(tmp_path / "blocks.npy", layer.packed("q4_0")["blocks"])
    oracle.assert_same(dequantize({"blocks": np.load(tmp_path / "blocks.npy", "r")}, "q4_0"), layer.dense())
