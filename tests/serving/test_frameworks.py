"""Ids and found scales under PyTorch's graphs and Dask."""

import numpy as np
import pytest

import restride as rs
from tests.serving.cases import scales_of
from tests.serving.test_ids import TOKENS, random, with_tokens
from tests.serving.test_quantize import FP8, PER_HEAD
from tests.support import oracle
from tests.support.backends import need

CALLS = {
    "index": lambda x: rs.convert(x, "THD", "THD", index={"T": [2, 0]}),
    "quantize": lambda x: rs.quantize(x, "THD", "THD", dtype="int8", block=PER_HEAD)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_dask_and_jit_are_refused_by_name(name):
    torch, dask = need("torch"), need("dask.array")
    with pytest.raises(rs.ArgumentError, match=f"{name}.*has no gradient"):
        CALLS[name](torch.tensor(TOKENS, requires_grad=True))
    with pytest.raises(rs.ArgumentTypeError, match=f"{name}.*Dask"):
        CALLS[name](dask.from_array(TOKENS))
    with pytest.raises(rs.ArgumentTypeError, match=f"{name}.*JAX"):
        need("jax").jit(CALLS[name])(TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_torch_compile_goes_around_them(name):
    torch = need("torch")
    compiled = torch.compile(lambda x: CALLS[name](x * 2) + 1, backend="eager")
    oracle.assert_same(compiled(torch.tensor(TOKENS)).numpy(), CALLS[name](TOKENS * 2) + 1)


@pytest.mark.parametrize("is_graph", [False, True], ids=["called", "replayed"])
def test_a_decoding_step_on_cuda_takes_new_tokens_and_slots(cuda_torch, is_graph):
    torch, rng = cuda_torch, np.random.default_rng(0)
    x, slots = (
        torch.zeros(256, 8, 128, dtype=torch.float16, device="cuda"),
        torch.full((256,), -1, device="cuda"),
    )
    cache = torch.zeros(32, 8, 16, 128, dtype=torch.float8_e4m3fn, device="cuda")
    scales, expected = torch.ones(512, 8, device="cuda"), np.zeros(cache.shape, oracle.numpy_dtype(FP8))

    def step():
        rs.quantize(x, "THD", "TH16tD", block=PER_HEAD, out=cache, scales=scales, out_index={"T": slots})

    if is_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for factor in range(1, 6):
        tokens, chosen = random(256, 8, 128) * factor, rng.permutation(512)[:256]
        x.copy_(torch.from_numpy(tokens)), slots.copy_(torch.from_numpy(chosen))
        step()
        own, _ = scales_of(tokens, list("THD"), PER_HEAD, FP8, True)
        expected = with_tokens(
            expected, oracle.convert_values(tokens, FP8, quantise=(own[..., None], 0)), chosen
        )
        oracle.assert_same(cache.view(torch.uint8).cpu().numpy(), expected.view(np.uint8))
        oracle.assert_same(scales[slots].cpu().numpy(), own)
    rs.check_ids()
    slots[7] = 512
    step()
    with pytest.raises(rs.ArgumentError, match="held 512"):
        rs.check_ids()
