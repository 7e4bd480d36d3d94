"""From the arguments of a call to a plan: which devices, which library, which route."""

from __future__ import annotations

from collections.abc import Callable

from restride._base.dtypes import UINT8, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._codegen.lower.cpu.transposes import LINE_BYTES
from restride._describe.conversion import Conversion, Request, describe
from restride._describe.placement import ArraySpec
from restride._describe.rule import DIVIDE, DST_SCALE, FILL, INVERSE_STD, MEAN, STD
from restride._describe.work import Work
from restride._format.formats import Format, as_format, declared_quant, read_sizes, storage_of
from restride._format.quant import has_arrays
from restride._format.storage import RGBA
from restride._plan.operands import Operands
from restride._plan.plan import Expected, Plan, Variant
from restride._plan.routes import End, OperandValues, Route, choose_route
from restride._plan.routes.route import location
from restride._runtime.arrays import Device, Library, View, default_library
from restride._runtime.devices import Wanted, device_of_queue, read_device
from restride._runtime.gpu import Location
from restride._runtime.opencl.limits import channel_for
from restride._runtime.tuning.conversions import tune as tune_launch
from restride._runtime.tuning.search import read_level

RouteMaker = Callable[[Work, OperandValues, End, End], Route]

_ROUNDINGS = ("nearest", "toward_zero")


def make_plan(
    source: View,
    target: View | None,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: object = None,
    sizes: object = None,
    device: object = None,
    stream: object = None,
    mean: object = None,
    std: object = None,
    rounding: str = "nearest",
    saturate: bool = False,
    tune: str = "none",
    library: Library,
    route: RouteMaker = choose_route,
    denormalises: bool = False,
) -> Plan:
    """`library` is that of x itself, where `source` may be a view of it through another.

    With `denormalises`, values are multiplied by `std`, and then `mean` is added.
    """
    if rounding not in _ROUNDINGS:
        raise ArgumentError(f'rounding is {rounding!r}; choose "nearest" or "toward_zero"')
    read_level("tune", tune)
    src, dst = as_format(src), as_format(dst)
    asked = None if dtype is None else as_dtype(dtype)
    wanted = None if device is None else read_device(device)

    source_device, target_device = choose_devices(source, target, wanted, near_device(stream, wanted, target))
    gpu = source_device or target_device
    given = Operands(src.quant, dst.quant, mean, std, stream, gpu, denormalises=denormalises)
    _check_one_gpu(gpu, target_device, given)

    x = _spec_for(source, src, storage_of(src).dtype)
    out = target and _spec_for(
        target, dst, storage_of(dst).dtype or asked or (None if dst.texel == RGBA else x.dtype)
    )
    request = Request(
        storage_of(src),
        storage_of(dst),
        x,
        out,
        asked,
        tuple(read_sizes(sizes).items()),
        tuple(operand.spec for operand in given),
        toward_zero=rounding == "toward_zero",
        saturate=bool(saturate),
        quantiser=dst.quant._method if dst.quant else DIVIDE,
        has_same_quants=given.has_same_quants,
        default_fill=given.default_fill and given.default_fill.spec,
    )
    _check_codes_have_quant(src, dst, x, given)
    conversion = describe(request)
    values = _operand_values(conversion, given)
    source.library.check_readable(source.array)
    source_end = _end(source, source_device)
    results = library if library.has_arrays_on(target_device) else default_library(target_device)

    def variant(conversion: Conversion, end: End, results: Library) -> Variant:
        made = route(conversion.work, values, source_end, end)
        # A crossing has a launch on each side for each shape of chunk. Most chunks have the first shape.
        if any([tune_launch(launch, tune) for launch in made.launches[:2]]):  # noqa: C419
            made = route(conversion.work, values, source_end, end)
        return Variant(conversion, made, results)

    def with_new_result() -> Variant:
        alone = (
            describe(request._replace(dst=conversion.dst, out=None, sizes=tuple(conversion.sizes.items())))
            if out
            else conversion
        )
        results.check_holds(alone.result)
        maker, image = results, None
        if alone.dst.is_texture and not alone.has_gaps:
            maker, image = results.for_texture(alone.dst, alone.result, target_device)
        return variant(alone, End(target_device, image, is_open_to_host=not image), maker)._replace(
            image=image
        )

    into_out = None
    if target:
        into_out = variant(conversion, _end(target, target_device), results)._replace(
            image=target.library.image(target)
        )
    return Plan(
        x=Expected.of(source, source_device),
        library=library,
        out=target and Expected.of(target, target_device),
        target_device=target_device,
        into_out=into_out,
        with_new_result=with_new_result,
        device_operands=[each.value for each in given if isinstance(each.value, View)],
        stream=stream,
        is_reusable=not any(declared_quant(fmt) and has_arrays(fmt.quant) for fmt in (src, dst)),
    )


def _check_codes_have_quant(src: Format, dst: Format, x: ArraySpec, given: Operands) -> None:
    preset = storage_of(dst).preset
    if not (preset and preset.holds_codes) or declared_quant(dst):
        return
    is_scaled = declared_quant(src) is not None or given.by_name.keys() & {MEAN, STD, INVERSE_STD}
    if is_scaled or (storage_of(src).dtype or x.dtype).kind == "float":
        raise ArgumentTypeError(
            f"{preset.name} holds quantised codes, so a source of real values needs quant, "
            f"as in Format({preset.name!r}, quant=Quant(scale))"
        )


def _operand_values(conversion: Conversion, given: Operands) -> dict[str, bytes | Location]:
    dtype = conversion.dst.element
    given.check_values(conversion.src.element, dtype, quantises=conversion.work.rule.has(DST_SCALE))
    operands, fill = dict(given.by_name), conversion.dst.fill
    values: dict[str, bytes | Location] = {FILL: bytes(dtype.size)}
    if fill is not None:
        values[FILL] = dtype.encode(fill)
    elif (zero_point := given.default_fill) and zero_point.device:
        operands[FILL] = zero_point
    elif zero_point:
        values[FILL] = dtype.encode(zero_point.on_host.item())
    return values | {
        name: each.value if isinstance(each.value, bytes) else location(each.value)
        for name, each in operands.items()
    }


def near_device(stream: object, wanted: Wanted | None, view: View | None) -> Device:
    """The OpenCL context that a call names, for memory that does not say which it is in."""
    near = device_of_queue(stream) or (wanted.exact if wanted else None)
    if near is None and view and getattr(view.array, "context", None):
        return view.library.device(view, None)
    return near


def choose_devices(
    source: View, target: View | None, wanted: Wanted | None, near: Device
) -> tuple[Device, Device]:
    source_device = source.library.device(source, near)
    if target:
        target_device = target.library.device(target, near or source_device)
        if wanted and not wanted.takes(target_device):
            raise ArgumentError(
                f"device asks for {wanted}, but out is on {target_device or 'cpu'}; leave out device"
            )
    else:
        target_device = source_device
        if wanted and not wanted.takes(source_device):
            target_device = near if near and wanted.takes(near) else wanted.open()
    return source_device, target_device


def _check_one_gpu(gpu: Device, target_device: Device, operands: Operands) -> None:
    if gpu and target_device and gpu != target_device:
        where = "another context of it" if str(gpu) == str(target_device) else target_device
        raise DeviceError(
            f'x is on {gpu} and the result on {where}; convert to device="cpu" first, and from there'
        )
    for operand in operands:
        if operand.device and operand.device != gpu:
            raise DeviceError(
                f"{operand.spec.name} is on {operand.device}, but the conversion is on {gpu or 'cpu'}; "
                "pass it from the host"
            )


def _end(view: View, device: Device) -> End:
    if device is None:
        return End(None, misalignment=view.address % LINE_BYTES)
    return End(
        device,
        view.library.image(view),
        view.library.is_open_to_host(view),
        device.misalignment(location(view)),
    )


def _spec_for(view: View, fmt: Format, dtype: DType | None) -> ArraySpec:
    """An integer image may hold the raw bytes of texels for which OpenCL has no format."""
    spec, image = view.library.spec(view), view.library.image(view)
    if image and dtype and fmt.is_texture and image.channel.kind != "float":
        natural = channel_for(dtype, fmt.texel)
        if natural.bits == image.channel.bits and (
            fmt.texel != RGBA or dtype.needs_ml_dtypes or dtype.kind == "opaque"
        ):
            return ArraySpec.dense(
                (*spec.shape[:2], fmt.texel // dtype.per_byte), UINT8 if dtype.bits < 8 else dtype
            )
    return spec
