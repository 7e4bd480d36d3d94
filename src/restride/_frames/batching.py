"""Sorting pictures that have records into batches, each with the key of its kernel and its tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from restride._codegen.lower.frames.planes import STACK_STRIDE
from restride._codegen.lower.frames.reader import WINDOW_BYTES
from restride._codegen.lower.frames.resampling import taps_per_word
from restride._codegen.lower.frames.weights import WeightsKernel
from restride._format.pixels import LUMA, UPRIGHT, Orientation, Pixels
from restride._format.sampling import AFFINE, BOX, COPY, PERSPECTIVE, FrameList, Resampling, Sampling
from restride._frames.album_records import album_cuts, album_resizes
from restride._frames.albums import Album, Measures
from restride._frames.batches import Batch, batches_task, table_name
from restride._frames.form import FORMS_KEPT, Form
from restride._frames.geometry import Box, Cut
from restride._frames.lists import Frames
from restride._frames.numbers import coding_of
from restride._frames.records import Tables, cut_records, resize_records, warp_records
from restride._frames.request import Reading
from restride._frames.tasks import most_frames, room_for
from restride._plan import ConvertTask
from restride._runtime.arrays import Device
from restride._runtime.cpu.device import host_target


def in_batches(
    frames: Frames, reading: Reading, tensor: ConvertTask, device: Device
) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    batches, counts = [], []
    values: dict[str, Any] = {STACK_STRIDE: frames.stack.stride if frames.stack else 0}
    for index, (first, forms, sources) in enumerate(_runs(frames, reading, device)):
        form, own = forms[0] if forms else frames.series[0][0], slice(first, first + len(forms))
        frame_list = FrameList(room_for(sources), len(form.spans) == 1, has_records=True)
        if reading.warps:
            loader, tables = _warping(form, forms, reading.warps.inverses[own], reading, frame_list, device)
        elif isinstance(frames, Album):
            loader, tables = _from_album(
                form, frames.measures.part(own), reading.places[own], reading, frame_list, device
            )
        else:
            pictures = tuple(zip(forms, reading.cuts[own], strict=True))
            loader, tables = _resizing(
                form, pictures, reading._replace(cuts=(), borders=()), frame_list, device
            )
        values |= {table_name(table, index): data for table, data in tables.items()}
        batches.append(Batch(loader, len(form.spans), sources))
        counts.append(len(forms))
    batches[-1] = batches[-1]._replace(frames=batches[-1].loader.frames.room)
    return batches_task(tensor, tuple(batches)), (*reading.size[::-1], *counts), values


def _runs(frames: Frames, reading: Reading, device: Device) -> Iterator[tuple[int, list[Form], int]]:
    """For each launch: its first picture, the form of each picture, and the number of sources that hold them."""
    if len(frames.sources) == 1:
        yield 0, [frames.series[0][0]] * reading.pictures, 1
        return

    first, channels, weighs = 0, reading.channels, reading.has_weights
    for (_, arrays, _), group in itertools.groupby(
        frames.series, lambda each: _code_for(each[0], channels, weighs)
    ):
        forms = [form for form, count in group for _ in range(count)]
        most = most_frames(device, arrays, reading.size[0] * reading.size[1])
        for start in range(0, len(forms), most):
            part = forms[start : start + most]
            yield first + start, part, len(part)
        first += len(forms)


@lru_cache(maxsize=FORMS_KEPT)
def _code_for(form: Form, channels: str, weighs: bool) -> tuple[Pixels, int, Orientation]:
    """What neighbours must share to go through one launch. Weights say by themselves how a frame lies."""
    pixels = coding_of(form, channels, draws=False).pixels
    return pixels, len(form.spans), UPRIGHT if weighs else form.orientation


def _has_short_rows(forms: Sequence[Form], channels: str) -> bool:
    return any(coding_of(form, channels, draws=False).has_short_rows for form in set(forms))


def _warping(
    form: Form, forms: Sequence[Form], inverses: Any, reading: Reading, frames: FrameList, device: Device
) -> tuple[Sampling | Resampling, Tables]:
    mapping = PERSPECTIVE if reading.warps and reading.warps.has_perspective else AFFINE
    key = _sampling(form, reading, _has_short_rows(forms, reading.channels), frames, device)
    return key._replace(mapping=mapping), warp_records(forms, inverses, reading.channels)


def _from_album(
    form: Form, measures: Measures, places: Sequence[Box], reading: Reading, frames: FrameList, device: Device
) -> tuple[Sampling | Resampling, Tables]:
    channels, has_short_rows = reading.channels, bool(measures.row_bytes.min() < WINDOW_BYTES)
    if reading.has_weights:
        key, kernel = _resampling(form, reading, has_short_rows, frames, device, crosses=False)
        return key, album_resizes(form, measures, places, channels, reading.size, kernel)
    sampling = _sampling(form, reading, has_short_rows, frames, device)
    return sampling, album_cuts(form, measures, places, channels)


@lru_cache(maxsize=32)
def _resizing(
    form: Form, pictures: tuple[tuple[Form, Cut], ...], reading: Reading, frames: FrameList, device: Device
) -> tuple[Sampling | Resampling, Tables]:
    channels, distinct = reading.channels, dict.fromkeys(pictures)
    has_short_rows = _has_short_rows([each for each, _ in distinct], channels)
    crosses = any(cut.crosses(each.size) for each, cut in distinct)
    if reading.has_weights:
        key, kernel = _resampling(form, reading, has_short_rows, frames, device, crosses=crosses)
        return key, resize_records(pictures, channels, reading.size, kernel)
    sampling = _sampling(form, reading, has_short_rows, frames, device)
    if crosses or any(cut.fractions for _, cut in distinct):
        sampling = sampling._replace(mapping=BOX)
    # A copy must know at which columns neighbours share their chroma.
    elif not sampling.pixels.is_yuv and all(cut.crop[2:] == cut.picture[2:] for _, cut in distinct):
        sampling = sampling._replace(filter=COPY)
    return sampling, cut_records(pictures, channels)


def _sampling(
    form: Form, reading: Reading, has_short_rows: bool, frames: FrameList, device: Device
) -> Sampling:
    channels, pixels = reading.channels, coding_of(form, reading.channels, draws=False).pixels
    return Sampling(
        pixels,
        channels,
        reading.interpolation,
        False,
        has_short_rows,
        frames,
        1,
        form.orientation,
        has_scratch=not device,
    )


def _resampling(
    form: Form, reading: Reading, has_short_rows: bool, frames: FrameList, device: Device, *, crosses: bool
) -> tuple[Resampling, WeightsKernel]:
    channels, pixels = reading.channels, coding_of(form, reading.channels, draws=False).pixels
    # Deeper samples are kept apart, but for YUV's colours, which are defined as those of its rounded RGB.
    is_exact = reading.antialias and (pixels.bits == 8 or (pixels.is_yuv and channels != LUMA))
    key = Resampling(pixels, channels, has_short_rows, frames, is_exact, crosses)
    per_word = taps_per_word(key, (device.target if device else host_target()).native)
    return key, WeightsKernel(reading.interpolation, reading.antialias, is_exact, per_word)
