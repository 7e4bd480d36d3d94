"""Which devices a call's arrays are on, and which its result is for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from restride._base.errors import ArgumentError, DeviceError
from restride._describe.nest import DST
from restride._runtime.arrays import ArrayType, Device, View
from restride._runtime.devices import device_of_queue, read_device


def stream_or_queue(stream: Any, device: Any) -> Any:
    return queue_only(device) if stream is None and device is not None else stream


def queue_only(stream: Any) -> Any:
    """An OpenCL queue brings its context, and so shapes a program. A CUDA stream does not."""
    return stream if hasattr(stream, "flush") else None


def choose_devices(
    source: View, target: View | None, device: object, stream: object
) -> tuple[Device, Device]:
    wanted = None if device is None else read_device(device)
    # The OpenCL context that the call names serves for memory that does not say which it is in.
    near = device_of_queue(stream) or (wanted.exact if wanted else None)
    for view in (target, source):
        if near is None and view and getattr(view.array, "context", None):
            near = view.library.device(view, None)
    source_device = target_device = source.library.device(source, near)
    if target:
        target_device = target.library.device(target, near or source_device)
        if wanted and not wanted.takes(target_device):
            raise ArgumentError(
                f"device asks for {wanted}, but out is on {target_device or 'cpu'}; leave out device"
            )
    elif wanted and not wanted.takes(source_device):
        target_device = near if near and wanted.takes(near) else wanted.open()
    if source_device and target_device and source_device != target_device:
        where = "another context of it" if str(source_device) == str(target_device) else target_device
        raise DeviceError(
            f'x is on {source_device} and the result on {where}; convert to device="cpu" first, and from there'
        )
    return source_device, target_device


def types_of(
    views: Mapping[str, View], device: object, stream: object
) -> tuple[dict[str, ArrayType], Device]:
    """With the device of the result."""
    source_device, target_device = choose_devices(next(iter(views.values())), views.get(DST), device, stream)
    return types_beside(views, source_device or target_device), target_device


def types_beside(views: Mapping[str, View], gpu: Device) -> dict[str, ArrayType]:
    """Of arrays that must be on the host, or on the one device of their call."""
    types = {name: ArrayType.of(view, view.library.device(view, gpu)) for name, view in views.items()}
    for name, type_ in types.items():
        if type_.device not in (None, gpu):
            raise DeviceError(
                f"{name} is on {type_.device}, but the conversion is on {gpu or 'cpu'}; pass it from the host"
            )
    return types
