"""Plans, and formats with scales, in another process."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need, queue_in_a_new_context
from tests.support.processes import run_python
from tests.support.tensors import as_texture, counting, packed, poisoned, sizes_of

X = counting(2, 7, 5, 9)


def again(thing):
    return pickle.loads(pickle.dumps(thing))


def test_a_plan_runs_in_another_process(tmp_path):
    plan = rs.plan(X, "NCHW", "NCHW4c", dtype=np.float16, mean=counting(7))
    (tmp_path / "job").write_bytes(pickle.dumps((plan, X)))
    run_python(
        f"import pathlib, pickle; job = pathlib.Path({str(tmp_path / 'job')!r}); "
        "plan, x = pickle.loads(job.read_bytes()); job.write_bytes(pickle.dumps(plan(x)))"
    )
    expected = packed(X - counting(7, 1, 1)).astype("float16")
    oracle.assert_same(pickle.loads((tmp_path / "job").read_bytes()), expected)


def test_a_plan_keeps_its_device_its_strides_and_its_out(backend):
    x, out = backend.put(X[:, ::-1]), backend.put(poisoned(2, 2, 5, 9, 4, dtype="float16"))
    plan = rs.plan(x, "NCHW", "NCHW4c", out=out)
    copy = again(again(plan))
    assert copy.explain() == plan.explain()
    for result in (copy(x, out=out), copy(x)):
        oracle.assert_same(backend.get(result), packed(X[:, ::-1]).astype("float16"))
    with pytest.raises(rs.ArgumentError, match="this plan takes"):
        copy(backend.put(X))


def test_a_plan_across_devices(gpu):
    there = again(rs.plan(X, "NCHW", "mnn.image", device=gpu.name))(X)
    oracle.assert_same(gpu.get(there).view("float32"), as_texture(X))
    back = again(rs.plan(there, "mnn.image", "NCHW", sizes=sizes_of(X), device="cpu"))
    oracle.assert_same(back(there), X)


def test_a_plan_keeps_the_values_that_it_was_made_with():
    x, scales, mean, sizes = counting(2, 3), np.float32([1, 0.5, 0.25]), [1, 2, 3], {"C": 3}
    plan = rs.plan(
        x, "WC", rs.Format("WC", "int8", quant=rs.Quant(scales, block={"C": 1})), mean=mean, sizes=sizes
    )
    scales[:], mean[:], sizes["C"] = 9, [9] * 3, 9
    assert again(plan)(x).tolist() == [[0, 0, 0], [3, 6, 12]]


def test_a_plan_keeps_its_library(torch):
    x = torch.ones(2, 3)
    plan = again(rs.plan(x, "WC", "CW", dtype=torch.bfloat16, std=torch.tensor([1, 2, 4])))
    assert torch.equal(plan(x), torch.tensor([[1, 1], [0.5, 0.5], [0.25, 0.25]], dtype=torch.bfloat16))
    assert plan(x.requires_grad_()).requires_grad


def test_a_format_keeps_its_scales():
    fmt = rs.Format("WC", "int8", quant=rs.Quant(np.float32([1, 2]), np.int8([0, 1]), block={"W": 1}))
    assert rs.convert(np.int8([[1, 2], [3, 4]]), again(fmt), "WC").tolist() == [[1, 2], [4, 6]]


def test_a_plan_with_a_mean_on_a_device_is_refused(gpu):
    with pytest.raises(rs.ArgumentTypeError, match="from the host"):
        pickle.dumps(rs.plan(gpu.put(X), "NCHW", "NCHW4c", mean=gpu.put(counting(7))))


def test_a_plan_tied_to_the_callers_queue_or_context_is_refused(opencl):
    arrays = need("pyopencl.array", "opencl")
    with pytest.raises(rs.ArgumentTypeError, match="each call"):
        pickle.dumps(rs.plan(opencl.put(X), "NCHW", "NCHW4c", stream=opencl.queue))
    theirs = arrays.to_device(queue_in_a_new_context(opencl.queue.device), X)
    with pytest.raises(rs.ArgumentTypeError, match="context"):
        pickle.dumps(rs.plan(theirs, "NCHW", "NCHW4c"))


@pytest.mark.parametrize(
    "fmt",
    [
        rs.Format("NH|CW8c", "bfloat16", fill=-0.0, pad={"W": (1, 2)}, align={"H": 64}, texel=8),
        rs.Format("mnn.conv_int4", bitorder="little", quant=rs.Quant(0.25)),
        rs.Format("mnn.conv1x1_int8_image", texel=4),
        rs.Format("ascend.NC1HWC0", "int8"),
        rs.Format("HW", np.dtype([("a", "u1"), ("b", "u1")]), strides={"H": 32}),
    ],
    ids=str,
)
def test_a_format_is_pickled_by_public_names_alone(fmt):
    assert b"restride._" not in pickle.dumps(fmt)
    assert (again(fmt), again(fmt).quant) == (fmt, fmt.quant)


def test_a_pickled_format_is_still_its_preset():
    assert rs.Format(again(rs.Format("ascend.NC1HWC0")), "int8").layout == "NCHW32c"
