"""What an OpenCL device reports about itself, and what follows from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._base.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from restride._base.errors import DeviceError, OutOfMemoryError
from restride._codegen.lower.surfaces import Channel
from restride._describe.rule import DST_SCALE, INVERSE_STD, MEAN, SRC_SCALE, STD, Rule
from restride._format.notation import Layout
from restride._format.storage import RGBA, Storage

CHANNEL_TYPES = {
    Channel("float", 32): "FLOAT",
    Channel("float", 16): "HALF_FLOAT",
    Channel("unorm", 8): "UNORM_INT8",
    Channel("unorm", 16): "UNORM_INT16",
    **{Channel("int", bits): f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{Channel("uint", bits): f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
}

_SMALLEST_ORDINARY = 2.0**-40
"""Differences and products of numbers no smaller than this stay far from the subnormal range."""


def channel_for(dtype: DType, texel: int) -> Channel:
    """The image format for a texture: its own dtype if OpenCL has it, else integers that hold the raw bytes."""
    for channel in CHANNEL_TYPES:
        if texel == RGBA and channel.kind != "unorm" and channel.dtype == dtype:
            return channel
    bits = texel * dtype.bits // RGBA
    if bits not in (8, 16, 32):
        raise DeviceError(
            f"an OpenCL image has texels of 4, 8 or 16 bytes, but {texel} x {dtype} is {texel * dtype.bits / 8:g}"
        )
    return Channel("int" if bits == 32 else "uint", bits)


@dataclass(frozen=True)
class Limits:
    name: str
    max_threads: int
    shared_bytes: int
    max_allocation: int
    max_parameter_bytes: int
    max_image: tuple[int, int]
    """Width and height; (0, 0) on a device with no images."""
    channels: frozenset[Channel]
    svm: str
    """The finest kind of shared virtual memory: fine, coarse, or empty for none."""
    float64: bool
    exact_division: bool
    subnormals: bool
    shares_host_memory: bool
    fused_multiply_add: bool = False
    half_subnormals: bool = True
    """Its conversions to and from float16 keep them. Only embedded profiles may not."""
    ieee_floats: bool = True
    """It rounds to nearest, and has infinities and NaNs. Only embedded profiles may not."""

    @classmethod
    def of(cls, cl: Any, context: Any, device: Any) -> Limits:
        def optional(name: str) -> int:
            try:
                return int(getattr(device, name))
            except (cl.Error, AttributeError):
                return 0

        is_embedded = "EMBEDDED" in device.profile
        if not device.endian_little or (is_embedded and "cles_khr_int64" not in device.extensions):
            raise DeviceError(
                f"{device.name.strip()} is big-endian or has no 64-bit integers; convert on the CPU"
            )
        formats = []
        if device.image_support:
            formats = cl.get_supported_image_formats(
                context, cl.mem_flags.READ_WRITE, cl.mem_object_type.IMAGE2D
            )
        rgba_types = {
            each.channel_data_type for each in formats if each.channel_order == cl.channel_order.RGBA
        }
        svm = optional("svm_capabilities") if hasattr(cl, "SVMPointer") else 0
        return cls(
            name=device.name.strip(),
            max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            shared_bytes=device.local_mem_size,
            max_allocation=device.max_mem_alloc_size,
            max_parameter_bytes=device.max_parameter_size,
            max_image=(device.image2d_max_width, device.image2d_max_height)
            if device.image_support
            else (0, 0),
            channels=frozenset(
                channel
                for channel, name in CHANNEL_TYPES.items()
                if getattr(cl.channel_type, name) in rgba_types
            ),
            svm="" if not svm else "fine" if svm & cl.device_svm_capabilities.FINE_GRAIN_BUFFER else "coarse",
            float64="cl_khr_fp64" in device.extensions,
            exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
            fused_multiply_add=bool(device.single_fp_config & cl.device_fp_config.FMA),
            subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
            shares_host_memory=bool(optional("host_unified_memory")),
            half_subnormals=not is_embedded,
            ieee_floats=all(
                device.single_fp_config & getattr(cl.device_fp_config, name)
                for name in ("ROUND_TO_NEAREST", "INF_NAN")
            ),
        )

    def check_allocation(self, nbytes: int) -> None:
        if nbytes > self.max_allocation:
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes on {self.name}, whose limit is {self.max_allocation:,}"
            )

    def check_image(self, fmt: Storage, shape: tuple[int, ...], channel: Channel) -> None:
        (height, width, _), (max_width, max_height) = shape, self.max_image
        instead = f"the buffer layout {Layout(fmt.layout.pieces)} has the same bytes"
        if not max_width:
            raise DeviceError(f"{self.name} has no images; {instead}")
        if channel not in self.channels:
            raise DeviceError(f"{self.name} has no RGBA {CHANNEL_TYPES[channel]} images; {instead}")
        if not (0 < width <= max_width and 0 < height <= max_height):
            raise DeviceError(
                f"{fmt.layout} needs an image of {width} x {height} texels, but those of {self.name} "
                f"go from 1 x 1 to {max_width} x {max_height}; {instead}"
            )

    def check_rule(self, rule: Rule, operands: Mapping[str, object] | None) -> None:
        """Refuse arithmetic that would give other bits here than everywhere else."""
        # Resizing and mixing colours are arithmetic that the rule does not show.
        pixels = getattr(rule.loader or rule.drawing, "pixels", None)
        if pixels and pixels.is_float and not self.subnormals:
            self._refuse("flushes float32 subnormals to zero, which a frame of floats may hold")
        if pixels and pixels.is_float and not self.ieee_floats:
            self._refuse(
                "does not round floats to nearest, or has no infinities, which a frame of floats needs"
            )
        if rule.keeps_values:
            return
        if not self.ieee_floats and (rule.computes or "float" in (rule.src.kind, rule.dst.kind)):
            self._refuse("does not round floats to nearest, or has no infinities")
        dtypes = rule.src, rule.dst, *(operand.dtype for operand in rule.operands)
        if not self.float64 and (rule.is_wide or FLOAT64 in dtypes):
            self._refuse("has no float64")
        if not self.exact_division and rule.has(STD):
            self._refuse("cannot divide exactly, which a std on the device needs")
        if not self.subnormals and _may_meet_subnormals(rule, operands):
            self._refuse("flushes float32 subnormals to zero, which this conversion could meet")

    def _refuse(self, lack: str) -> None:
        raise DeviceError(f"{self.name} {lack}; convert on the CPU instead")


def _may_meet_subnormals(rule: Rule, operands: Mapping[str, object] | None) -> bool:
    has_them = (FLOAT64, FLOAT32, BFLOAT16)
    if not rule.computes:
        return (
            FLOAT64 in (rule.src, rule.dst) and rule.src != rule.dst and {rule.src, rule.dst} <= {*has_them}
        )
    # Next to an ordinary scale, a subnormal value gets the same code as 0 does.
    # Frames' integer pixels are far from subnormal, and so are those that a frame could tell from 0.
    if rule.drawing:
        return False
    if rule.has(STD) or (
        not rule.loader and rule.src in has_them and (rule.normalises or not rule.has(DST_SCALE))
    ):
        return True
    if operands is None:
        return False
    for name in filter(rule.has, (SRC_SCALE, MEAN, INVERSE_STD, DST_SCALE)):
        values, dtype = operands.get(name), rule.operand(name).dtype
        if dtype not in has_them:
            continue
        if not isinstance(values, bytes):
            return True
        magnitudes = abs(np.frombuffer(values, dtype.to_numpy()).astype(np.float32))
        if ((magnitudes > 0) & (magnitudes < _SMALLEST_ORDINARY)).any() or (
            magnitudes > 1 / _SMALLEST_ORDINARY
        ).any():
            return True
    return False
