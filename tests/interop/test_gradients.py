"""Gradients through `convert`, `permute` and plans."""

import numpy as np
import pytest

import restride as rs
from tests.support.processes import run_python

MEAN, STD = [1.0, -2.0, 3.0], [0.5, 4.0, -2.0]
SIZES = {"N": 2, "C": 3, "H": 2, "W": 3}

LAYOUT_CHANGES = {
    "transpose": ((2, 3, 2, 3), "NCHW", "NHWC", None),
    "pack": ((2, 3, 2, 3), "NCHW", rs.Format("NCHW2c", fill=7, pad={"W": (1, 2)}), None),
    "unpack": ((2, 2, 2, 3, 2), rs.Format("NCHW2c", fill=7), "NCHW", {"c": 3}),
    "merged pieces": ((2, 2, 3, 4), "NHWC4c", "NCHW", {"C": 3}),
    "new and lost axes": ((1, 2, 3), "DWC", "NCW", None),
    "into a texture": ((2, 3, 2, 3), "NCHW", "mnn.image", None),
    "out of a texture": ((4, 3, 4), "mnn.image", "NCHW", SIZES),
    "gaps": ((3, 1, 3), "CHW", "ncnn.pack1", None),
    "a longer flat buffer": ((40,), "NCHW", "NHWC", SIZES),
    "a short last row": ((8,), rs.Format("HW", strides={"H": 40}), "WH", {"H": 2, "W": 3}),
    "rank zero": ((), "", "C4c", None),
}


def random(torch, shape, device="cpu", dtype="float64"):
    values = np.random.default_rng(0).normal(size=shape).astype(dtype)
    return torch.tensor(values, device=device, requires_grad=True)


@pytest.mark.parametrize("name", LAYOUT_CHANGES)
def test_layout_changes(torch, device, name):
    shape, src, dst, sizes = LAYOUT_CHANGES[name]
    x = random(torch, shape, device)

    def convert(x):
        return rs.convert(x, src, dst, sizes=sizes)

    assert torch.equal(convert(x), convert(x.detach()))
    assert torch.autograd.gradcheck(convert, x)
    assert torch.autograd.gradgradcheck(convert, x, fast_mode=True)


@pytest.mark.parametrize("name", ["gaps", "into a texture", "pack"])
def test_a_broadcast_gradient(torch, name):
    shape, src, dst, _ = LAYOUT_CHANGES[name]
    x = random(torch, shape)
    rs.convert(x, src, dst).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("axes", [(2, 0, 1), (-1, 1, 0), (*range(3, 30), 2, 0, 1)])
def test_permute(torch, device, axes):
    x = random(torch, (2, 3, 4, *[1] * (len(axes) - 3)), device)
    weights = torch.arange(24, dtype=x.dtype, device=device).reshape(x.permute(axes).shape)
    result = rs.permute(x, axes)
    assert torch.equal(result.flatten(), x.permute(axes).flatten())
    (gradient,) = torch.autograd.grad(result, x, weights)
    assert torch.equal(gradient.permute(axes).flatten(), weights.flatten())


def test_complex_numbers(torch):
    x = torch.tensor([[1 + 2j, 3j, -1]], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rs.convert(x, "HW", "WH2w").conj(), x)


@pytest.mark.parametrize("given_as", ["list", "array", "tensor"])
def test_normalisation(torch, device, given_as):
    wrap = {"list": list, "array": np.array, "tensor": lambda each: torch.tensor(each, device=device)}[
        given_as
    ]
    x = random(torch, (2, 3, 2), device)

    def normalise(x):
        return rs.convert(x, "NCW", "NCW4c", dtype="float64", mean=wrap(MEAN), std=wrap(STD))

    assert torch.equal(normalise(x), normalise(x.detach()))
    # The arithmetic is float32's, so a difference needs a larger step than the default.
    assert torch.autograd.gradcheck(normalise, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_casts_have_the_gradient_of_pytorchs_own(torch, device, dtype):
    x, dtype = random(torch, (5, 7), device, "float32"), getattr(torch, dtype)
    ours, theirs = rs.convert(x, "HW", "WH", dtype=dtype), x.T.to(dtype)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(each, x, theirs.detach())[0] for each in (ours, theirs)))


def test_a_gradient_crosses_back_to_the_host(cuda_torch):
    x = random(cuda_torch, (2, 3))
    assert cuda_torch.autograd.gradcheck(lambda x: rs.convert(x, "WC", "CW4c", device="cuda"), x)
    assert cuda_torch.autograd.gradcheck(lambda x: rs.permute(x.cuda(), (1, 0), device="cpu"), x)


def test_a_large_result_can_be_changed_in_place(torch):
    x = torch.ones(1100, 1000, requires_grad=True)
    rs.permute(x, (1, 0)).mul_(3).sum().backward()
    assert (x.grad == 3).all()


def test_a_plan_carries_a_gradient_and_still_checks_its_input(torch):
    x = random(torch, (2, 3))
    plan = rs.plan(x, "WC", "CW", out=torch.empty(3, 2, dtype=torch.float16), std=np.array(STD))
    result = plan(x)
    assert (result.dtype, torch.equal(result, plan(x.detach()))) == (torch.float16, True)
    result.sum().backward()
    assert x.grad.tolist() == [[2, 0.25, -0.5]] * 2
    with pytest.raises(rs.ArgumentError, match="this plan takes"):
        plan(random(torch, (4, 3)))
    with pytest.raises(rs.ArgumentError, match="into out"):
        plan(x, out=torch.empty(3, 2, dtype=torch.float16))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "int8"}, "into int8"),
        ({"dtype": "uint4"}, "into uint4"),
        ({"dst": rs.Format("CW", "float8_e4m3fn", quant=rs.Quant(0.5))}, "quantised"),
        ({"dst": rs.Format("CW", "int8", quant=rs.Quant(np.ones(3), block={"C": 1}))}, "Quant"),
        ({"dtype": "float16", "saturate": True}, "saturate"),
        ({"out": np.zeros((3, 2))}, "into out"),
    ],
    ids=str,
)
def test_a_gradient_that_cannot_be_carried_is_an_error(torch, options, reason):
    x, call = random(torch, (2, 3)), {"src": "WC", "dst": "CW"} | options
    with pytest.raises(rs.ArgumentError, match=f"{reason}.*detach"):
        rs.convert(x, **call)
    assert not np.any(options.get("out"))
    with torch.no_grad():
        assert rs.convert(x, **call).shape[0] == 3


def test_a_gradient_cannot_go_to_opencl_or_a_given_stream(torch):
    x = random(torch, (2, 3))
    with pytest.raises(rs.ArgumentError, match="OpenCL"):
        rs.permute(x, (1, 0), device="opencl")
    with pytest.raises(rs.ArgumentError, match=r"torch\.cuda\.stream"):
        rs.convert(x, "WC", "CW", device="cuda", stream=0)


def test_only_x_can_need_a_gradient(torch):
    learnt = torch.ones(3, requires_grad=True)
    quantised = rs.Format("CW", "int8", quant=rs.Quant(learnt, block={"C": 1}))
    for x in (np.ones((2, 3)), torch.ones(2, 3), random(torch, (2, 3))):
        for options in (
            {"mean": learnt},
            {"std": learnt},
            {"dst": quantised},
            {"out": learnt.expand(2, 3).T + 0},
        ):
            with pytest.raises(rs.ArgumentError, match="detach"):
                rs.convert(x, **{"src": "WC", "dst": "CW"} | options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dual_tensors_are_refused(torch):
    forward, x = torch.autograd.forward_ad, torch.ones(2, 3)

    def transposed(x):
        return rs.permute(x, (1, 0))

    with forward.dual_level(), pytest.raises(rs.ArgumentError, match="reverse mode"):
        transposed(forward.make_dual(x, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_func_equals_pytorchs_own_operations(torch, device):
    padded, func = rs.Format("WC4c", "float64", fill=7), torch.func

    def ours(x, std, photo):
        packed = rs.convert(x, "CW", padded, mean=MEAN, std=std) * rs.permute(photo, (1, 0))[:, None]
        return rs.rearrange(packed, "(w p) 1 c -> p (c w)", p=2) ** 3

    def theirs(x, std, photo):
        packed = torch.nn.functional.pad((x.T - x.new_tensor(MEAN)) / std, (0, 1), value=7) * photo.T
        return packed.reshape(2, 2, 4).permute(1, 2, 0).flatten(1) ** 3

    def total(function):
        return lambda *arguments: function(*arguments).sum()

    x, std = random(torch, (5, 3, 4), device).detach(), torch.tensor(STD, device=device)
    photo = torch.arange(16, dtype=torch.uint8, device=device).reshape(4, 4)
    for transform, arguments in [
        (func.jacrev, (x[0], std)),
        (func.jacfwd, (x[0], std)),
        (lambda each: func.hessian(total(each)), (x[0], std)),
        (lambda each: func.jacrev(func.jacrev(total(each))), (x[0], std)),
        (lambda each: func.vmap(func.grad(total(each)), (0, None, None)), (x, std)),
        (lambda each: func.grad(total(func.vmap(each, (0, 0, None)))), (x, std * x[:, :, 0].sign())),
    ]:
        torch.testing.assert_close(transform(ours)(*arguments, photo), transform(theirs)(*arguments, photo))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", ["jacrev", "jacfwd"])
def test_torch_func_drops_no_gradient_either(torch, transform):
    for function, problem in [
        (lambda x: rs.convert(x, "C", "C", dtype="int8") * x, "into int8"),
        (lambda x: rs.rearrange(x, "c -> c", dtype="int8") * x, "into int8"),
        (lambda x: rs.convert(x, "C", "C", mean=x), "only x"),
        (lambda x: rs.convert(x.detach(), "C", "C", std=x), "only x"),
    ]:
        with pytest.raises(rs.ArgumentError, match=problem):
            getattr(torch.func, transform)(function)(torch.ones(3))


@pytest.mark.parametrize(
    "options",
    [{"src": 4}, {"dst": "C-W"}, {"sizes": {"C": 3.5}}, {"sizes": {"WC": 3}}, {"mean": "a"}, {"dtype": 3.5}],
    ids=str,
)
def test_bad_input_gets_restrides_error_with_a_gradient_too(torch, options):
    with pytest.raises(rs.Error):
        rs.convert(random(torch, (2, 3)), **{"src": "WC", "dst": "CW"} | options)


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_a_call_that_needs_no_gradient_bypasses_the_operators():
    script = """
import sys, torch, restride as rs
x = torch.ones(2, 3, requires_grad=True)
rs.convert(x.detach(), "WC", "CW")
with torch.no_grad():
    rs.permute(x, (1, 0))
print("restride._interop.pytorch_ops" in sys.modules)
rs.permute(x, (1, 0))
print("restride._interop.pytorch_ops" in sys.modules)
"""
    assert run_python(script).split() == ["False", "True"]
