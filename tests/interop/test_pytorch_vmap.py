"""`torch.vmap`, alone and with gradients and graphs."""

import pytest

import restride as rs
from tests.interop.test_gradients import LAYOUT_CHANGES, random
from tests.support.internals import launches

CALLS = {
    **{
        name: (shape, src, dst, {"sizes": sizes}) for name, (shape, src, dst, sizes) in LAYOUT_CHANGES.items()
    },
    "half a byte left": ((3, 5), "HW", rs.Format("WH", "int4", quant=rs.Quant(0.3)), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_is_one_launch_with_the_bytes_of_a_loop(torch, device, name):
    shape, src, dst, options = CALLS[name]

    def convert(x):
        return rs.convert(x, src, dst, **options)

    x = random(torch, (2, 3, *shape), device).detach()
    expected = torch.stack([torch.stack([convert(item) for item in row]) for row in x])
    with launches() as launched:
        result = torch.vmap(torch.vmap(convert), in_dims=-1)(x.movedim(0, -1).contiguous())
    assert (torch.equal(result, expected), len(launched)) == (True, 1)


@pytest.mark.parametrize("name", ["pack", "out of a texture", "gaps", "a longer flat buffer", "rank zero"])
def test_gradients_pass_through(torch, device, name):
    shape, src, dst, sizes = LAYOUT_CHANGES[name]
    batched = torch.vmap(lambda x: rs.convert(x, src, dst, sizes=sizes, std=0.5, dtype="float64"))
    assert torch.autograd.gradcheck(batched, random(torch, (2, *shape), device), check_batched_grad=True)


def test_permute_and_rearrange(torch, device):
    def function(x):
        return rs.rearrange([rs.permute(x, (-1, 0)), x.T * 2], "n (w p) h -> w (h n p)", p=2)

    x = random(torch, (3, 5, 4), device)
    expected = torch.stack([function(item) for item in x.detach().unbind(1)])
    assert torch.equal(torch.vmap(function, in_dims=1)(x), expected)
    assert torch.autograd.gradcheck(torch.vmap(function, in_dims=1), x)


def test_each_item_may_have_its_own_mean(torch, device):
    def centred(x, mean):
        return rs.convert(x, "CW", "WC", mean=mean, dtype="float64")

    x, means = (random(torch, shape, device).detach() for shape in [(4, 3, 5), (4, 3)])
    assert torch.equal(torch.vmap(centred)(x, means), x.mT - means[:, None])
    assert torch.equal(torch.vmap(centred, (0, None))(x, means[0]), x.mT - means[0])
    assert torch.equal(torch.vmap(centred, (None, 0))(x[0], means), x[0].T - means[:, None])


def test_a_mean_may_be_a_list_of_tensors_and_loses_no_gradient(torch):
    x, mean = torch.rand(2, 3, 4, 4), torch.rand(3, requires_grad=True)
    centred = torch.vmap(lambda item: rs.convert(item, "CHW", "CHW", mean=[*item[:, 0, 0]]))(x)
    assert torch.equal(centred, x - x[:, :, :1, :1])
    for _ in range(3):
        rs.convert(x, "NCHW", "NHWC", mean=mean.tolist())
    for given in (x, x.clone().requires_grad_()):
        with pytest.raises(rs.Error):
            rs.convert(given, "NCHW", "NHWC", mean=list(mean))


def test_calls_that_are_no_operators_name_the_transform(torch):
    def codes(x):
        return rs.quantize(x, "HW", "WH", dtype="int8")[0]

    with pytest.raises(rs.ArgumentError, match=r"batched by .*torch\.vmap"):
        torch.vmap(codes)(torch.rand(2, 3, 4))
    with pytest.raises(Exception, match="restride has operators only for"):
        torch.compile(codes, fullgraph=True, backend="eager")(torch.rand(3, 4))


@pytest.mark.slow
def test_inside_a_graph(torch):
    torch.compiler.reset()
    function = torch.vmap(lambda x: rs.rearrange(rs.convert(x, "CW", "WC4c"), "(w p) 1 c -> p w c", p=2))
    x = random(torch, (2, 3, 6))
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_torch_func_grad_ends_a_graph(torch):
    gradient = torch.func.grad(lambda x: rs.convert(x, "CW", "WC", std=0.5).sum())
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"inside torch\.func\.grad"):
        torch.compile(gradient, fullgraph=True, backend="eager")(torch.ones(1, 2))
    torch.compiler.reset()
    assert torch.compile(gradient, backend="aot_eager")(torch.ones(1, 2)).tolist() == [[2, 2]]


def test_what_it_cannot_do_is_named(torch):
    x, codes = torch.ones(2, 3), rs.Format("C", "int8", quant=rs.Quant(torch.ones(3), block={"C": 1}))
    for call, problem in [
        (lambda x: rs.convert(x, "C", "C", out=torch.empty(3)), "into out"),
        (lambda x: rs.rearrange(x, "c -> c", out=torch.empty(3)), "into out"),
        (lambda x: rs.convert(x, "C", codes), "Quant that has arrays"),
        (lambda x: rs.permute(x, (1, 0)), "x has 1 dimensions"),
    ]:
        with pytest.raises(rs.ArgumentError, match=problem):
            torch.vmap(call)(x)
