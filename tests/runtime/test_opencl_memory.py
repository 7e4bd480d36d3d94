"""pyopencl's arrays, buffers, images and shared virtual memory."""

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, need, queue_in_a_new_context
from tests.support.gpu_schedules import check_images
from tests.support.internals import across_a_bus
from tests.support.tensors import as_texture, counting, packed, poisoned, raw, sizes_of

X = counting(2, 7, 5, 9)
PLAIN, PACKED = rs.Format("NCHW", "float32"), rs.Format("NCHW4c", "float32")


@pytest.fixture
def cl(opencl):
    need("pyopencl.array", "opencl")
    need("pyopencl.tools", "opencl")
    return need("pyopencl", "opencl")


@pytest.fixture(params=["as it is", "across a bus"])
def device(request, opencl):
    if request.param == "as it is":
        yield opencl
        return
    with across_a_bus(opencl) as apart:
        yield apart


def buffer_of(cl, device, array, flags="READ_WRITE"):
    return cl.Buffer(
        device.queue.context, getattr(cl.mem_flags, flags) | cl.mem_flags.COPY_HOST_PTR, hostbuf=raw(array)
    )


def bytes_in(cl, device, buffer):
    contents = np.empty(buffer.size, "uint8")
    cl.enqueue_copy(device.queue, contents, buffer, wait_for=rs.opencl.events(buffer))
    return contents


def need_svm(cl, device, grain):
    try:
        offered = device.queue.device.svm_capabilities
    except cl.Error:
        offered = 0
    if not offered & getattr(cl.device_svm_capabilities, f"{grain.upper()}_GRAIN_BUFFER"):
        pytest.skip(f"this OpenCL device has no {grain}-grained SVM")


def test_a_result_is_an_array_in_the_callers_context(cl, opencl):
    queue = queue_in_a_new_context(opencl.queue.device)
    for result in (
        rs.convert(X, "NCHW", "NCHW4c", device=queue),
        rs.convert(X, "NCHW", "NCHW4c", device="opencl", stream=queue),
        rs.convert(cl.array.to_device(queue, X), "NCHW", "NCHW4c"),
    ):
        assert (type(result), result.queue) == (cl.array.Array, queue)
        oracle.assert_same(result.get(), packed(X))
    assert type(rs.convert(result, "NCHW4c", "NCHW", sizes={"C": 7}, device="cpu")) is np.ndarray


def test_a_slice_of_a_pooled_array(cl, opencl):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(opencl.queue))
    x = cl.array.to_device(opencl.queue, X, allocator=pool)
    oracle.assert_same(rs.convert(x[1:, ::-1], "NCHW", "NCHW4c").get(), packed(X[1:, ::-1]))


def test_buffers_on_either_side(cl, device):
    x, out = buffer_of(cl, device, X, "READ_ONLY"), buffer_of(cl, device, poisoned(packed(X).size + 2))
    assert (
        rs.opencl.wait(rs.convert(x, PLAIN, PACKED, sizes=sizes_of(X), out=out, stream=device.queue)) is out
    )
    assert bytes_in(cl, device, out).tolist() == [*raw(packed(X)), *[POISON] * 8]
    rs.convert(-X, "NCHW", PACKED, out=out, stream=device.queue)
    oracle.assert_same(
        rs.convert(out, PACKED, "NCHW", sizes=sizes_of(X), device="cpu", stream=device.queue), -X
    )


def test_a_buffer_that_is_closed_to_the_host_is_reached_by_kernels(cl, device):
    hidden = cl.Buffer(device.queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.HOST_NO_ACCESS, X.nbytes)
    rs.convert(X, "NCHW", PLAIN, out=hidden, stream=device.queue)
    oracle.assert_same(
        rs.convert(hidden, PLAIN, "NCHW", sizes=sizes_of(X), device="cpu", stream=device.queue), X
    )


def test_access_flags_are_respected(cl, opencl):
    with pytest.raises(rs.ArgumentError, match="WRITE_ONLY"):
        rs.convert(buffer_of(cl, opencl, X, "WRITE_ONLY"), PLAIN, PACKED, sizes=sizes_of(X))
    with pytest.raises(rs.ArgumentError, match="READ_ONLY"):
        rs.convert(X, "NCHW", PLAIN, out=buffer_of(cl, opencl, X, "READ_ONLY"))


@pytest.mark.parametrize("lead", [0, 4])
def test_a_buffer_over_the_callers_host_memory(cl, opencl, lead):
    memory = np.zeros(X.nbytes + 16, "uint8")[lead:][: X.nbytes]
    memory[:] = raw(X)
    x = cl.Buffer(opencl.queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
    oracle.assert_same(rs.convert(x, PLAIN, PACKED, sizes=sizes_of(X)).get(), packed(X))


def test_overlap_is_seen_through_sub_buffers(cl, opencl):
    step = opencl.queue.device.mem_base_addr_align // 8
    whole = buffer_of(cl, opencl, counting(4 * step, dtype="uint8"))
    first, middle, last = (whole.get_sub_region(index * step, 2 * step) for index in range(3))
    with pytest.raises(rs.ArgumentError, match="overlaps x"):
        rs.convert(first, "C", "C", out=middle)
    rs.opencl.wait(rs.convert(first, "C", "C", out=last))
    assert bytes_in(cl, opencl, last).tolist() == counting(2 * step, dtype="uint8").tolist()


def test_overlap_is_seen_through_host_memory_that_buffers_use(cl, opencl):
    memory, flags = counting(4096, dtype="uint8"), cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    x, out = (cl.Buffer(opencl.queue.context, flags, hostbuf=memory) for _ in range(2))
    for source in (x, memory[::-1]):
        with pytest.raises(rs.ArgumentError, match="overlaps x"):
            rs.convert(source, "C", "C", out=out)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_into_an_image_to_another_and_out_again(opencl, dtype):
    check_images(opencl, dtype, "default")


def test_a_dtype_that_images_lack_goes_as_raw_integers(opencl):
    dtype = "bfloat16"
    fmt = rs.Format("NH|CW4c", dtype)
    image = rs.convert(X, "NCHW", fmt, device="opencl")
    assert raw(opencl.get(image)).tolist() == raw(as_texture(X).astype(oracle.numpy_dtype(dtype))).tolist()
    back = rs.convert(image, fmt, "NCHW", sizes=sizes_of(X), device="cpu")
    oracle.assert_same(back, X.astype(oracle.numpy_dtype(dtype)))


@pytest.mark.parametrize(
    ("dtype", "channel_type"),
    [
        ("float32", "FLOAT"),
        ("float16", "HALF_FLOAT"),
        ("uint8", "UNSIGNED_INT8"),
        ("int16", "SIGNED_INT16"),
        ("uint32", "UNSIGNED_INT32"),
    ],
)
def test_a_texture_result_is_an_image_of_its_dtype(cl, opencl, dtype, channel_type):
    image = rs.convert(X, "NCHW", "mnn.image", dtype=dtype, device="opencl")
    assert (type(image), image.shape) == (cl.Image, (18, 10))
    assert image.format == cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, channel_type))
    assert raw(opencl.get(image)).tolist() == raw(oracle.convert_values(as_texture(X), dtype)).tolist()


@pytest.mark.parametrize("rounding", ["nearest", "toward_zero"])
def test_half_images_hold_the_bits_that_the_cpu_gives(opencl, rounding):
    halves = np.arange(1 << 16).astype("uint16").view("float16")
    with np.errstate(invalid="ignore"):
        x = (halves.astype("float32") * np.float32(1 + 2**-11 + 2**-20)).reshape(128, 512)
    texels = opencl.convert(x, "HW", "H|W4w", dtype="float16", rounding=rounding).view("float16")
    oracle.assert_same(texels.reshape(x.shape), oracle.convert_values(x, "float16", rounding=rounding))


@pytest.mark.parametrize(("dtype", "channel_type"), [("uint8", "UNORM_INT8"), ("uint16", "UNORM_INT16")])
def test_a_normalised_image_gives_and_takes_its_stored_integers(opencl, dtype, channel_type):
    x = np.resize(np.arange(np.iinfo(dtype).max + 1, dtype=dtype), (128, 128, 4))
    out = opencl.image(np.zeros_like(x), channel_type)
    rs.convert(opencl.image(x, channel_type), "H|WC", "W|HC", sizes=sizes_of(x, "HWC"), out=out)
    oracle.assert_same(opencl.get(out).view(dtype), x.transpose(1, 0, 2))


def test_raw_texels_of_16_bytes(cl, opencl):
    x, fmt = np.arange(-128, 128).astype("int8").reshape(4, 64), rs.Format("H|W16w", "int8", texel=16)
    image = rs.convert(opencl.put(x), "HW", fmt)
    assert (image.shape, image.format.channel_data_type) == ((4, 4), cl.channel_type.SIGNED_INT32)
    assert opencl.get(image).tobytes() == x.tobytes()
    oracle.assert_same(rs.convert(image, fmt, "WH", sizes={"H": 4, "W": 64}).get(), x.T)


def test_an_image_as_out_gives_the_dtype_and_gets_its_padding(device):
    out = device.image(poisoned(10, 18, 4, dtype="float16"))
    assert rs.convert(X, "NCHW", "mnn.image", out=out, stream=device.queue) is out
    oracle.assert_same(device.get(out).view("float16"), as_texture(X).astype("float16"))


def test_an_array_may_hold_a_texture(opencl):
    out = opencl.put(poisoned(10, 18, 4))
    oracle.assert_same(rs.convert(opencl.put(X), "NCHW", "mnn.image", out=out).get(), as_texture(X))


def test_images_that_do_not_fit_the_call(cl, opencl):
    image = opencl.image(as_texture(X))
    with pytest.raises(rs.ArgumentError, match="sizes="):
        rs.convert(image, "mnn.image", "NCHW")
    with pytest.raises(rs.ArgumentError, match=r"\(10, 18, 4\)"):
        rs.convert(X[:1], "NCHW", "mnn.image", out=image)
    with pytest.raises(rs.ArgumentError, match="overlaps x"):
        rs.convert(image, "mnn.image", "mnn.image", sizes=sizes_of(X), out=image)
    volume = cl.create_image(opencl.queue.context, cl.mem_flags.READ_WRITE, image.format, (18, 5, 2))
    with pytest.raises(rs.ArgumentTypeError, match="2-D and RGBA"):
        rs.convert(X, "NCHW", "mnn.image", out=volume)
    with pytest.raises(rs.DeviceError, match="texels of 4, 8 or 16 bytes"):
        rs.convert(X, "NCHW", "mnn.image", dtype="float64", device="opencl")


@pytest.mark.parametrize("grain", ["coarse", "fine"])
def test_shared_virtual_memory(cl, device, grain):
    need_svm(cl, device, grain)
    queue, empty = device.queue, cl.csvm_empty if grain == "coarse" else cl.fsvm_empty
    x, out = (cl.SVM(empty(queue.context, like.shape, like.dtype)) for like in (X, packed(X)))
    rs.convert(X, "NCHW", "NCHW", out=x, stream=queue)
    rs.opencl.wait(rs.convert(x, "NCHW", "NCHW4c", out=out, stream=queue))
    with out.map_ro(queue) as seen:
        oracle.assert_same(np.array(seen), packed(X))
    oracle.assert_same(rs.convert(out, "NCHW4c", "NCHW", sizes={"C": 7}, device="cpu", stream=queue), X)
    with pytest.raises(rs.ArgumentError, match="pass a queue"):
        rs.convert(x, "NCHW", "NCHW4c")
    with pytest.raises(rs.ArgumentError, match="overlaps x"):
        rs.convert(x.mem, "NCHW", "NCHW", out=x, stream=queue)


@pytest.mark.filterwarnings("ignore:Array has different queue from backing SVM memory")
def test_svm_allocations_and_arrays_made_of_them(cl, device):
    need_svm(cl, device, "coarse")
    queue = device.queue
    # No queue for the allocator: PoCL can corrupt its heap when a queued free meets another allocation.
    x = cl.array.to_device(queue, X, allocator=cl.tools.SVMAllocator(queue.context))
    out = cl.SVMAllocation(queue.context, packed(X).nbytes, 0, cl.svm_mem_flags.READ_WRITE)
    rs.convert(x[1:], "NCHW", PACKED, out=out)
    back = rs.convert(out, PACKED, "NCHW", sizes=sizes_of(X[1:]), device="cpu", stream=queue)
    oracle.assert_same(back, X[1:])


def test_a_kernel_takes_buffers_once_the_svm_that_it_took_is_freed(cl, opencl):
    need_svm(cl, opencl, "coarse")
    queue = opencl.queue
    x, out = (
        cl.SVMAllocation(queue.context, like.nbytes, 0, cl.svm_mem_flags.READ_WRITE)
        for like in (X, packed(X))
    )
    rs.opencl.wait(rs.convert(x, PLAIN, PACKED, sizes=sizes_of(X), out=out, stream=queue))
    x.release()
    out.release()
    oracle.assert_same(rs.convert(opencl.put(X), PLAIN, PACKED).get(), packed(X))


def test_floats_go_into_a_normalised_image_only_with_their_scale(opencl):
    x, out = np.float32([[[0.25, 0.6, 0.75, 1]]]), opencl.image(np.zeros((1, 1, 4), "uint8"), "UNORM_INT8")
    with pytest.raises(rs.ArgumentTypeError, match=r"Quant\(1 / 255\)"):
        rs.convert(x, "HWC", "H|WC", out=out)
    rs.convert(x, "HWC", rs.Format("H|WC", quant=rs.Quant(1 / 255)), out=out)
    assert opencl.get(out).ravel().tolist() == [64, 153, 191, 255]
    rs.convert(x * 100, "HWC", "H|WC", dtype="uint8", out=out)
    assert opencl.get(out).ravel().tolist() == [25, 60, 75, 100]
