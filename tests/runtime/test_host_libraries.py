"""PyTorch and JAX arrays in host memory."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need
from tests.support.processes import in_new_process
from tests.support.tensors import counting, packed, raw


@pytest.fixture
def torch():
    return need("torch")


@pytest.fixture
def jax():
    jax = need("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("side", [3, 300])
def test_a_tensor_gives_a_plain_tensor(torch, side):
    x = counting(2, 5, side, side)
    result = rs.convert(torch.from_numpy(x).contiguous(memory_format=torch.channels_last), "NCHW", "NCHW4c")
    assert (type(result), result.is_contiguous(), result._base) == (torch.Tensor, True, None)
    oracle.assert_same(result.numpy(), packed(x))


@pytest.mark.parametrize("name", oracle.NUMBERS)
def test_every_torch_dtype(torch, name):
    x = np.float32([[1, 2, 3], [4, 6, 96]])
    result = rs.convert(torch.from_numpy(x), "HW", "WH", dtype=getattr(torch, name))
    assert result.dtype == getattr(torch, name)
    assert (
        raw(result.view(torch.uint8).numpy()).tolist() == raw(x.T.astype(oracle.numpy_dtype(name))).tolist()
    )
    assert rs.convert(result, "WH", "HW", dtype="float32").tolist() == x.tolist()


def test_tensors_that_are_sliced_expanded_empty_or_of_rank_zero(torch):
    whole = torch.arange(60.0).reshape(3, 4, 5)
    for x in (whole[1:, ::2, 1:4], whole[:1].expand(6, 4, 5), whole[:0], whole[1, 2, 3]):
        axes = list(reversed(range(x.ndim)))
        assert torch.equal(rs.permute(x, axes), x.permute(axes))


def test_gaps_in_a_new_tensor_are_zero(torch):
    result = rs.convert(torch.ones(2, 1, 3), "CHW", "ncnn.pack1", dtype="bfloat16")
    assert result.tolist() == [1, 1, 1, 0, 0, 0, 0, 0] * 2


def test_a_lazy_negation_or_conjugation_is_applied(torch):
    z = torch.tensor([[1 + 2j, 3 - 4j]])
    assert z.conj().imag.is_neg()
    assert rs.permute(z.conj(), (1, 0)).tolist() == [[1 - 2j], [3 + 4j]]
    assert rs.permute(z.conj().imag, (1, 0)).tolist() == [[-2], [4]]
    with pytest.raises(rs.ArgumentError, match="lazy"):
        rs.permute(z, (0, 1), out=torch.zeros_like(z).conj())


def test_libraries_mix_in_one_call(torch):
    x, out = counting(4, 3), torch.empty(3, 4)
    assert rs.convert(x, "WC", "CW", out=out, mean=torch.tensor([1, 2, 3], dtype=torch.bfloat16)) is out
    oracle.assert_same(out.numpy(), (x - np.float32([1, 2, 3])).T)
    oracle.assert_same(rs.convert(out, "CW", "CW", out=np.empty((3, 4), "float32")), out.numpy())


def test_autograd_notices_that_out_was_written(torch):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    product = (weight * saved).sum()
    rs.convert(torch.zeros(3), "C", "C", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inference_mode(torch):
    with torch.inference_mode():
        assert rs.permute(torch.ones(1, 2), (1, 0), out=torch.zeros(2, 1)).tolist() == [[1], [1]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_with_no_plain_memory_are_refused(torch):
    dense = torch.eye(2)
    rs.convert(dense, "HW", "WH")
    emptied = torch.eye(2)
    emptied.untyped_storage().resize_(0)
    shrunk = torch.eye(3)[1:, 1:]
    rs.convert(shrunk, "HW", "WH")
    shrunk.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([dense[0], dense[1, :1]])
    for x in (
        dense.to_sparse(),
        dense.to_sparse_csr(),
        dense.to("meta"),
        dense.to_mkldnn(),
        nested,
        emptied,
        shrunk,
    ):
        with pytest.raises(rs.Error):
            rs.convert(x, "HW", "WH")


def test_a_tensor_goes_to_opencl_and_comes_back_into_one(torch, opencl):
    x = torch.arange(6.0).reshape(2, 3)
    there = rs.convert(x, "HW", "WH", device="opencl")
    assert there.get().tolist() == x.T.tolist()
    assert torch.equal(rs.convert(there, "WH", "HW", out=torch.empty(2, 3)), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
def test_a_jax_array_gives_a_jax_array(jax, dtype):
    x = counting(2, 5, 3, 4) % 8
    result = rs.convert(jax.numpy.asarray(x), "NCHW", "NCHW4c", dtype=dtype)
    assert isinstance(result, jax.Array)
    oracle.assert_same(np.asarray(result), packed(x).astype(oracle.numpy_dtype(dtype)))
    oracle.assert_same(np.asarray(rs.convert(result, "NCHW4c", "NCHW", sizes={"C": 5}, dtype="float32")), x)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_jax_arrays_that_are_empty_or_of_rank_zero(jax, shape):
    x = counting(*shape)
    result = rs.permute(jax.numpy.asarray(x), range(len(shape))[::-1])
    assert (result.shape, result.tolist()) == (x.T.shape, x.T.tolist())


def test_a_jax_result_still_being_computed_is_waited_for(jax):
    x = jax.numpy.ones((700, 700))
    assert (np.asarray(rs.permute(x @ x, (1, 0))) == 700).all()


def test_a_dtype_that_jax_would_narrow_is_refused(jax):
    x = jax.numpy.ones(3)
    with jax.enable_x64(True):
        assert rs.convert(x, "C", "C", dtype="float64").dtype == "float64"
    with jax.enable_x64(False), pytest.raises(rs.ArgumentTypeError, match="jax_enable_x64"):
        rs.convert(x, "C", "C", dtype="float64")


def test_jax_arrays_that_cannot_serve(jax):
    x, deleted = jax.numpy.ones(3), jax.numpy.ones(3)
    deleted.delete()
    with pytest.raises(rs.ArgumentError, match="read-only"):
        rs.convert(counting(3), "C", "C", out=x)
    with pytest.raises(rs.ArgumentTypeError, match="outside jit"):
        jax.jit(lambda traced: rs.plan(traced, "C", "C"))(x)
    with pytest.raises(rs.Error, match="deleted"):
        rs.convert(deleted, "C", "C")


@pytest.mark.parametrize(("dst", "width"), [("CHW", 1 << 20), ("ncnn.pack1", 3)])
def test_a_result_can_be_resized(torch, dst, width):
    result = rs.convert(torch.ones(2, 1, width), "CHW", dst)
    count = result.numel()
    assert result.resize_(2 * count)[:count].sum() == 2 * width


def test_a_size_in_a_tensor_is_read_at_each_call(torch):
    size = torch.tensor(3)
    for x in (counting(1, 4), torch.ones(1, 4)):
        for extent in (3, 3, 3, 3, 2):
            assert len(rs.convert(x, "C4c", "C", sizes={"C": size.fill_(extent)})) == extent


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_jax_arrays_of_small_integers(jax, name):
    values = np.arange(6).reshape(2, 3) - 3 * (name == "int4")
    x = jax.numpy.asarray(values, name)
    assert rs.convert(x, "HW", "WH", dtype="int8").tolist() == values.T.tolist()
    oracle.assert_same(np.asarray(rs.convert(x, "HW", "WH")), oracle.pack_bits(np.asarray(x).T))
    moved = rs.permute(x, (1, 0))
    assert (isinstance(moved, jax.Array), moved.dtype, moved.tolist()) == (True, x.dtype, values.T.tolist())


def convert_on_each_of_two_cpus():
    import jax

    for device in jax.devices("cpu")[::-1]:
        x = jax.device_put(counting(2, 2, dtype="uint8"), device)
        plan = pickle.loads(pickle.dumps(rs.plan(x, "HW", "WH")))
        for result in (rs.convert(x, "HW", "WH"), rs.permute(x, (1, 0)), plan(x)):
            assert (result.device, result.tolist()) == (device, x.T.tolist())
        print(device.id)


@pytest.mark.usefixtures("jax")
def test_a_result_stays_on_the_cpu_device_of_its_source():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert in_new_process(convert_on_each_of_two_cpus, env=flags).split() == ["1", "0"]
