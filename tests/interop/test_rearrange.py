"""`rearrange` of PyTorch's, JAX's and Dask's arrays. einops, in the same place, is the oracle."""

import numpy as np
import pytest

import restride as rs
from tests.interop.test_gradients import random
from tests.support.backends import need
from tests.support.tensors import counting

PATCHIFY = "b c (h p) (w q) -> b (h w) (p q c)"


def attention(rearrange):
    def function(x):
        q, k = rearrange(x, "b n (two h d) -> two b h n d", two=2, h=2)
        return rearrange([q * 2, k], "two ... n d -> n (... two d) 1", n=x.shape[1])

    return function


@pytest.fixture
def theirs():
    return attention(need("einops").rearrange)


ours = attention(rs.rearrange)


def test_tensors(torch, device):
    einops = need("einops")
    for shift in range(4):
        whole = torch.arange(2 * 3 * 8 * 8, dtype=torch.float32, device=device).reshape(2, 3, 8, 8) + shift
        for x in (whole, whole.mT, torch._neg_view(whole)):
            expected = einops.rearrange(x, PATCHIFY, p=2, q=4).half()
            assert torch.equal(rs.rearrange(x, PATCHIFY, p=2, q=4, dtype=torch.half), expected)
            assert torch.equal(rs.rearrange(x, PATCHIFY, p=2, q=4, out=torch.empty_like(expected)), expected)
    assert rs.rearrange(whole.requires_grad_(), PATCHIFY, p=2, q=4, dtype=torch.half).requires_grad


def test_a_length_in_a_tensor_is_read_at_each_call(torch):
    x, p = np.zeros(12), torch.tensor(0)
    for length in (2, 2, 2, 2, 3):
        assert rs.rearrange(x, "(h p) -> p h", p=p.fill_(length)).shape == (length, 12 // length)


def test_a_repeated_call_on_tensors_still_checks_out(torch, device):
    x, out = torch.ones(4, 4, device=device), torch.empty(4, 4, device=device)
    for version in range(1, 5):
        assert rs.rearrange(x, "h w -> w h", out=out)._version == version
    for other, problem in [(x, "overlaps"), (out.requires_grad_(), "gradient")]:
        with pytest.raises(rs.ArgumentError, match=problem):
            rs.rearrange(x, "h w -> w h", out=other)


def test_gradcheck(torch, device):
    x = random(torch, (2, 3, 8), device)
    assert torch.autograd.gradcheck(ours, x)
    assert torch.autograd.gradgradcheck(ours, x, fast_mode=True)


def test_a_cast_carries_a_gradient_unless_it_is_to_integers(torch, device):
    x = random(torch, (4, 6), device, "float32")
    result = rs.rearrange(x, "h (w p) -> p h w", p=2, dtype=torch.bfloat16)
    expected = x.reshape(4, 3, 2).permute(2, 0, 1).bfloat16()
    assert torch.equal(result, expected)
    assert torch.equal(*(torch.autograd.grad(each, x, expected.detach())[0] for each in (result, expected)))
    for options, problem in [
        ({"dtype": "int8"}, "into int8"),
        ({"dtype": "int4"}, "use convert"),
        ({"out": torch.empty(6, 4)}, "into out"),
        ({"h": 1.5}, "whole number"),
        ({"h": 3}, "not h=3"),
    ]:
        with pytest.raises(rs.Error, match=problem):
            rs.rearrange(x, "h w -> w h", **options)


@pytest.mark.slow
def test_one_whole_graph_serves_every_size(torch, device, theirs):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in [("default", (3, 5, 16)), ("fail_on_recompile", (4, 7, 24))]:
        x = random(torch, shape, device)
        with torch.compiler.set_stance(stance):
            results = compiled(x), theirs(x)
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(each, x, results[1].detach())[0] for each in results))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_export_and_trace(torch, theirs):
    class Model(torch.nn.Module):
        def forward(self, x):
            return rs.rearrange(ours(x), "... 1 -> ...", dtype=torch.float16)

    example, x = torch.zeros(2, 3, 8), torch.rand(2, 9, 8)
    exported = torch.export.export(Model(), (example,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    assert "restride.permute" in str(exported.graph)
    for recorded in (exported.module(), torch.jit.trace(Model(), example)):
        assert torch.equal(recorded(x), theirs(x)[..., 0].half())


@pytest.mark.slow
def test_numpy_arrays_and_out_end_a_graph(torch):
    def function(x):
        moved = rs.rearrange(x + 1, "h w -> w h", out=torch.empty(3, 2))
        return torch.from_numpy(rs.rearrange(moved.numpy(), "w h -> (w h)"))

    torch.compiler.reset()
    for x in torch.rand(2, 2, 3):
        assert torch.equal(torch.compile(function, backend="eager")(x), x.T.flatten() + 1)


def test_jit_vmap_and_grad(jax, platform, theirs):
    x = counting(3, 2, 5, 8)
    assert "restride_convert" in jax.jit(ours).lower(x[0]).as_text()
    np.testing.assert_array_equal(ours(jax.numpy.asarray(x[0])), theirs(x[0]))
    for transform in (jax.vmap, lambda function: jax.vmap(jax.grad(lambda x: (function(x) ** 2).sum()))):
        np.testing.assert_array_equal(jax.jit(transform(ours))(x), transform(theirs)(x))
    cast = jax.jit(lambda x: rs.rearrange(x, "... -> (...)", dtype="float16"))(x)
    assert (cast.dtype, cast.tolist()) == ("float16", x.ravel().tolist())
    nibbles = jax.numpy.asarray(x[0, 0] % 7).astype("int4")
    assert rs.rearrange(nibbles, "h w -> (w h)").tolist() == (x[0, 0] % 7).T.ravel().tolist()
    with pytest.raises(rs.ArgumentError, match="leave out out"):
        jax.jit(lambda x: rs.rearrange(x, "... -> ...", out=np.zeros(x.shape)))(x)


def test_dask(theirs):
    da, x = need("dask.array"), counting(4, 6, 8)
    result = ours(da.from_array(x, (2, 3, 4)))
    assert isinstance(result, da.Array)
    np.testing.assert_array_equal(result.compute(), theirs(x))
