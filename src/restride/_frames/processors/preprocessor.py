"""`preprocessor`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from restride._base.dtypes import DTYPES, FLOAT32, UINT8, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, Error
from restride._describe.placement import ArraySpec
from restride._format.formats import Format, as_format
from restride._format.pixels import GRAY
from restride._frames.form import on_white, read_side
from restride._frames.geometry import Cut, Size
from restride._frames.lists import Frames
from restride._frames.processors.config import DETR, Patches, read_settings
from restride._frames.processors.patches import as_patches
from restride._frames.processors.sizes import cut_for
from restride._frames.reading import read, stream_on, upload_if_needed
from restride._frames.request import Reading
from restride._interop.graph_breaks import ends_graph
from restride._plan import Options, convert, permutation, stream_or_queue
from restride._runtime.arrays import library_of
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.devices import read_device


class Preprocessor:
    """What `preprocessor` returns. It can be pickled, as a data loader's workers need."""

    __module__ = "restride"

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any], dst: Any, dtype: Any, device: Any
    ) -> None:
        self._settings, self._dst, self._dtype, self._device = read_settings(config), dst, dtype, device
        # A fault is found now, and not with each picture.
        for check, given in ((as_format, dst), (as_dtype, dtype), (read_device, device)):
            if given is not None:
                check(given)

    def __repr__(self) -> str:
        return f"<Preprocessor for {self._settings.family}>"

    @ends_graph
    @in_default_float_mode
    def __call__(
        self,
        images: Any,
        dst: str | Format | None = None,
        *,
        dtype: Any = None,
        device: Any = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """`images` is any source of `from_frame`. The other arguments replace those given to `preprocessor`."""
        settings, dst = self._settings, self._dst if dst is None else dst
        dtype, device = self._dtype if dtype is None else dtype, self._device if device is None else device
        stream, is_on_white = stream_or_queue(stream, device), settings.is_on_white
        frames = Frames(
            images,
            stream,
            wants_alpha=None if is_on_white else False,
            seen_as=on_white if is_on_white else None,
        )
        if not frames.run_to_255:
            raise ArgumentTypeError(
                "a processor takes pictures of 8 bits, and not 16-bit or float ones; bring them to uint8 from 0 to 255"
            )
        if not frames.forms:
            raise ArgumentError("the stack holds no pictures")
        found = {form: cut_for(form.size, settings) for form, _ in frames.series}
        sizes, cuts = zip(*map(found.__getitem__, frames.forms), strict=True)
        options = Options(dtype, mean=settings.mean, std=settings.std)
        if settings.patches:
            if dst is not None:
                raise ArgumentError(f"the {settings.family} processor gives a list of patches; leave out dst")
            return self._patches(
                upload_if_needed(frames, device, stream),
                sizes,
                cuts,
                settings.patches,
                options,
                device,
                stream,
            )
        size = self._common_size(sizes)
        reading, fmt = self._reading(size, cuts), "NCHW" if dst is None else dst
        if settings.pads and not settings.crop:
            # Padding is 0 once it is normalised.
            reading = reading._replace(borders=settings.mean * 3)
        elif settings.crop and size != settings.crop:
            padding = {
                axis: (0, outer - inner) for axis, outer, inner in zip("WH", size, settings.crop, strict=True)
            }
            reading, fmt = reading._replace(size=settings.crop), Format(fmt, pad=padding)
        outputs = {"pixel_values": read(frames, reading, fmt, options, None, device, stream)}
        if settings.family == DETR and settings.pads:
            mask = np.zeros((len(sizes), *size[::-1]), np.uint8)
            for index, (width, height) in enumerate(sizes):
                mask[index, :height, :width] = 1
            outputs["pixel_mask"] = _integers_beside(outputs["pixel_values"], mask, stream)
        return outputs

    def _reading(self, size: Size, cuts: Sequence[Cut]) -> Reading:
        settings = self._settings
        return Reading(
            GRAY if settings.is_gray else "RGB", size, cuts, settings.interpolation, True, (0, 0, 0)
        )

    def _common_size(self, sizes: Sequence[Size]) -> Size:
        (width, height), wanted = map(max, zip(*sizes, strict=True)), self._settings.pad_size
        if not self._settings.pads and len(set(sizes)) > 1:
            raise ArgumentError(
                "this processor gives the pictures unlike sizes and does not pad; pass one at a time"
            )
        if wanted and (width > wanted[0] or height > wanted[1]):
            raise ArgumentError(
                f"pad_size is {wanted[0]} x {wanted[1]}, but the pictures need {width} x {height}"
            )
        return (
            (read_side("pad_size.width", wanted[0]), read_side("pad_size.height", wanted[1]))
            if wanted
            else (width, height)
        )

    def _patches(
        self,
        frames: Frames,
        sizes: Sequence[Size],
        cuts: Sequence[Cut],
        patches: Patches,
        options: Options,
        device: Any,
        stream: Any,
    ) -> dict[str, Any]:
        unit = patches.side * patches.merged
        if odd := next((size for size in sizes if size[0] % unit or size[1] % unit), None):
            raise ArgumentError(
                f"a picture is {odd[0]} x {odd[1]}, but without do_resize its sides must be multiples of {unit}"
            )
        resized = [
            read(
                frames.part(index, 1, stream),
                self._reading(size, [cut]),
                "CHW",
                Options(UINT8),
                None,
                device,
                stream,
            )
            for index, (size, cut) in enumerate(zip(sizes, cuts, strict=True))
        ]
        stream = stream if _device_of(resized[0]) else None
        values = as_patches(resized, patches, options._replace(dtype=options.dtype or FLOAT32), stream)
        grids = np.array(
            [(1, height // patches.side, width // patches.side) for width, height in sizes], np.int32
        )
        return {"pixel_values": values, "image_grid_thw": _integers_beside(values, grids, stream)}


def _device_of(array: Any) -> Any:
    view = library_of(array).view(array, None)
    return view.library.device(view, None)


def _integers_beside(result: Any, integers: Any, stream: Any) -> Any:
    """Of its library and on its device, as int64. JAX has no such type unless told to."""
    library, device, dtype = library_of(result), _device_of(result), DTYPES["int64"]
    try:
        library.check_holds(ArraySpec.scalar(dtype))
    except Error:
        dtype = DTYPES["int32"]
    stream = stream_on(device, stream, library.view(result, None)) if device else None
    formats = permutation(tuple(range(integers.ndim)), integers.ndim)
    return convert(
        integers, *formats, Options(dtype), device=str(device or "cpu"), stream=stream, like=library
    )


def preprocessor(
    config: str | os.PathLike[str] | Mapping[str, Any],
    dst: str | Format | None = None,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Preprocessor:
    """A Hugging Face image processor: a callable from pictures to a dict with "pixel_values" and any other outputs.

    Args:
        config: A model's folder, its preprocessor_config.json, or the dict in that.
        dst: The format of "pixel_values". By default NCHW, or for Qwen2VL its rows of patches.
        dtype: Their dtype. By default that of `dst`, or else float32.
        device: Where the outputs are to live. By default where the pictures do.
    """
    return Preprocessor(config, dst, dtype, device)
