"""torch.compile, torch.export, CUDA graphs and DataLoader workers."""

import sys

import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.processes import run_python

MEAN, STD = (0.5, 1.5, -1), np.float32([2, 4, 0.5])
PADDED = rs.Format("mnn.NC16HW16", pad={"W": (1, 1)}, fill=-1)
CODES = rs.Format("NHWC8c", "uint4", quant=rs.Quant(0.25, 8))


@pytest.fixture
def compiled(torch):
    """Through every stage but the generation of code, which takes a C++ compiler and much longer."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(
        function, **{"fullgraph": True, "backend": "aot_eager"} | options
    )


def images(torch, device="cpu", n=2, h=4, w=5, requires_grad=False):
    values = torch.linspace(-2, 2, n * 3 * h * w, device=device).reshape(n, 3, h, w)
    return values.requires_grad_(requires_grad)


def model(x):
    n, c, h, w = x.shape
    texture = rs.convert(x * 2, "NCHW", "mnn.image", mean=MEAN, std=STD, dtype=np.float16)
    padded = rs.convert(
        texture * 2, "mnn.image", PADDED, sizes={"N": n, "C": c, "H": h, "W": w}, dtype=x.dtype
    )
    return rs.permute(padded + 1, (0, 2, 3, 1, -1)) * 2


def check_against_eager(torch, function, x):
    results = [function(x), model(x)]
    assert torch.equal(*results)
    if x.requires_grad:
        assert torch.equal(*(torch.autograd.grad(each, x, results[1].detach())[0] for each in results))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_one_whole_graph(torch, compiled, device, requires_grad):
    check_against_eager(torch, compiled(model), images(torch, device, requires_grad=requires_grad))


def test_one_graph_serves_every_size(torch, compiled):
    function = compiled(model, dynamic=True)
    check_against_eager(torch, function, images(torch, n=2, h=6, w=5, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n, h, w in [(4, 7, 9), (5, 2, 16)]:
            check_against_eager(torch, function, images(torch, n=n, h=h, w=w, requires_grad=True))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_with_generated_code_around_it(cuda_torch, compiled):
    """On the CPU, generating that code takes a minute."""
    x = images(cuda_torch, "cuda", requires_grad=True)
    check_against_eager(cuda_torch, compiled(model, backend="inductor"), x)


def test_quantising_by_one_scale(torch, compiled):
    def there_and_back(x):
        return rs.convert(rs.convert(x, "NCHW", CODES), CODES, "NCHW", sizes={"C": 3})

    x = images(torch)
    assert torch.equal(compiled(there_and_back)(x), (x * 4).round().clamp(-8, 7) / 4)


def test_a_mean_in_a_tensor_is_read_at_each_call(torch, compiled, device):
    function, x = compiled(lambda x, mean: rs.convert(x, "NCHW", "NHWC", mean=mean)), images(torch, device)
    for mean in torch.arange(6.0, device=device).reshape(2, 3):
        assert torch.equal(function(x, mean), x.permute(0, 2, 3, 1) - mean)


def test_another_format_is_not_mistaken_for_the_first(torch, compiled):
    function, x = compiled(lambda x, fmt: rs.convert(x, "NCHW", fmt)), images(torch)
    for fmt in (rs.Format("NCHW4c", fill=1), rs.Format("NCHW4c", fill=2), "NHWC"):
        assert torch.equal(function(x, fmt), rs.convert(x, "NCHW", fmt))


@pytest.mark.parametrize("kind", ["out", "plan", "scales"])
def test_what_the_operators_do_not_take_ends_the_graph(torch, compiled, kind):
    x = images(torch)
    plan = rs.plan(x, "NCHW", "NHWC")
    codes = rs.Format("NHWC", "int8", quant=rs.Quant(torch.tensor([0.1, 0.2, 0.3]), block={"C": 1}))
    function = {
        "out": lambda x: rs.permute(x + 1, (0, 2, 3, 1), out=torch.empty(2, 4, 5, 3)) + 1,
        "plan": lambda x: plan(x + 1) + 1,
        "scales": lambda x: rs.convert(x + 1, "NCHW", codes) + 1,
    }[kind]
    with pytest.raises(RuntimeError, match="restride's operators take no"):
        compiled(function)(x)
    torch.compiler.reset()
    assert torch.equal(compiled(function, fullgraph=False)(x), function(x))


def test_a_lost_gradient_is_an_error_in_a_graph_too(torch, compiled):
    with pytest.raises((rs.Error, RuntimeError), match="cannot be carried"):
        compiled(lambda x: rs.convert(x, "NCHW", "NHWC", dtype="int8"))(images(torch, requires_grad=True))


@pytest.mark.usefixtures("torch")
def test_the_first_use_of_restride_may_be_inside_a_graph():
    script = """
import torch, restride as rs
function = torch.compile(lambda x: rs.convert(x, "HW", "WH"), fullgraph=True, backend="eager")
print(function(torch.tensor([[1, 2]])).tolist())
"""
    assert run_python(script) == "[[1], [2]]"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_export_and_trace_record_the_conversion(torch):
    class Pack(torch.nn.Module):
        def forward(self, x):
            return rs.permute(rs.convert(x, "NCHW", "NCHW4c", mean=MEAN, std=STD), (4, 0, 1, 2, 3))

    x = images(torch)
    for recorded in (torch.export.export(Pack(), (x,)).module(), torch.jit.trace(Pack(), x)):
        assert torch.equal(recorded(-x), Pack()(-x))


def test_the_operators_pass_pytorchs_own_checks(torch):
    x = images(torch, requires_grad=True)
    rs.permute(x, range(4))
    convert = (
        x,
        "NCHW",
        "NCHW4c",
        "float16",
        "C",
        [3],
        None,
        None,
        [1.0],
        torch.ones(3),
        None,
        "nearest",
        False,
        "none",
    )
    for operator, arguments in [("convert", convert), ("permute", (x, [3, 1, 0, 2], None))]:
        outcomes = torch.library.opcheck(getattr(torch.ops.restride, operator), arguments)
        assert set(outcomes.values()) == {"SUCCESS"}


def test_forward_and_backward_in_a_cuda_graph(cuda_torch):
    torch = cuda_torch
    graphed = torch.cuda.make_graphed_callables(
        model, (torch.zeros(2, 3, 4, 5, device="cuda", requires_grad=True),)
    )
    for scale in (1, -2):
        check_against_eager(torch, graphed, (images(torch, "cuda") * scale).requires_grad_())


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_forked_data_loader_workers(torch):
    photos = torch.randint(0, 256, (6, 600, 700, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    plan = rs.plan(photos[0], "HWC", "CHW", mean=128)
    plan(photos[0])

    def collate(batch):
        # One kernel that the parent made, and one that the worker compiles.
        return rs.convert(plan(batch[0]), "CHW", "CHW", dtype="bfloat16", std=0.5)

    data = need("torch.utils.data")
    loader = data.DataLoader(
        photos, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    assert torch.equal(torch.stack(list(loader)), ((photos.permute(0, 3, 1, 2) - 128.0) * 2).bfloat16())
