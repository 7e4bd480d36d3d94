"""A frame to a model's input as a subject.

As in `from_frame`, it is the conversion of a float32 NCHW tensor whose loader samples the frame. `TensorSubject` has
all that concerns the result, and this adds the planes, the crop and the loader.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from restride._base.dtypes import FLOAT32, UINT8
from restride._base.symbols import Trace, hint
from restride._codegen.lower import Channel
from restride._codegen.lower.frames.reader import WINDOW_BYTES
from restride._describe.nest import DST, SRC
from restride._describe.placement import own_placement
from restride._export import wording
from restride._export.frame_arguments import Taking
from restride._export.frame_geometry import OpenGeometry, least_stride, plane_bytes
from restride._export.pools import pool_of
from restride._export.subject import Described, Extents, Input, Sample, SelfTestTrial, Subject
from restride._export.tensors import TensorSubject
from restride._export.text import Parameter
from restride._format.formats import Format, storage_of
from restride._format.sampling import COPY, FrameList, Sampling
from restride._frames import CHANNEL_NAMES, PICTURES, Form, Frame, from_frame
from restride._frames.form import MAX_SIDE
from restride._frames.geometry import COVER, LETTERBOX, STRETCH, placed
from restride._frames.numbers import coding_of
from restride._plan import Options

_COPIED_PATCH, _RESIZED_PATCH = 8, 4
_TRIAL_SIDES = (1, 2, 5, 18, 47, 130, 321)
_GEOMETRY = {
    "src_w": f"the frame's width as it is stored, from 1 to {MAX_SIDE}",
    "src_h": "its height, likewise",
    "crop_x": "the left edge of the crop, which must lie within the upright picture",
    "crop_y": "its top edge",
    "crop_w": "its width, at least 1",
    "crop_h": "its height, at least 1",
}
_FITS = {
    STRETCH: "The crop is stretched over the result",
    LETTERBOX: "The crop keeps its shape, and is centred in a border of {border}",
    COVER: f"The crop keeps its shape, and covers the result with its centre, at no more than {MAX_SIDE} a side",
}


class FrameSubject(Subject):
    def __init__(self, form: Form, taking: Taking, dst: Format, options: Options) -> None:
        """Of the form, only what is the same for all sizes counts."""
        self._form, self._taking, self._options = form, taking, options
        self._channels = CHANNEL_NAMES[taking.channels]
        self._coding = coding_of(form, self._channels, draws=False)
        sizes = {"N": 1, "C": len(self._channels), **dict(zip("WH", taking.size or (), strict=False))}
        self._tensors = tensors = TensorSubject(PICTURES, dst, options._replace(sizes=sizes), is_tensor=False)
        self._planes = {
            plane: "".join(each.name for each in form.pixels.in_plane(plane)).lower()
            for plane in sorted({each.plane for each in self._coding.pixels.components})
        }
        """The names of those that are read."""

        self.result_dtype = tensors.result_dtype
        planes = {f"frames{plane}": f"{name}_plane" for plane, name in self._planes.items()}
        # A GPU's kernel has a parameter for the source. With a loader it is not read, but must still be a buffer.
        self.aliases = {**tensors.aliases, **planes, SRC: next(iter(planes.values()))}
        self.pointers = [
            *(
                Parameter("const void *", f"{name}_plane", f"the first row of plane {plane}")
                for plane, name in self._planes.items()
            ),
            *tensors.pointers[1:],
        ]
        self.extents = [
            *(
                Parameter(
                    "int64_t", f"{name}_stride", "bytes from row to row: at least a row, and below 2^31"
                )
                for name in self._planes.values()
            ),
            *(Parameter("int64_t", name, about) for name, about in _GEOMETRY.items()),
            *(each._replace(about=f"{each.about}; from 1 to {MAX_SIDE}") for each in tensors.extents),
        ]
        facts = dict(tensors.facts)
        self.facts = [
            ("From", wording.about_frame(form)),
            ("To", f"{facts['To']} The channels are {taking.channels}."),
            ("Fixed", facts["Fixed"]),
            ("Resize", self._about_resize()),
            ("Values", f"{wording.about_levels(form.pixels)} {facts['Values']}"),
        ]
        self.options = [
            *wording.frame_options(form),
            *tensors.result_options,
            *("--channels", taking.channels),
            *(["--resize", "{}x{}".format(*taking.size)] if taking.size else []),
            *["--fit", taking.fit] * (taking.fit != STRETCH),
            *[wording.list_option("--border", taking.border)] * (taking.fit == LETTERBOX),
            *("--interpolation", taking.interpolation),
            *wording.value_options(options),
        ]

    def _about_resize(self) -> str:
        fit, border = self._taking.fit, ", ".join(f"{each:g}" for each in self._taking.border)
        where = " The picture_ functions say where it lies in the result." * (fit == LETTERBOX)
        return f"{_FITS[fit].format(border=border)}. Interpolation is {self._taking.interpolation}.{where}"

    def _geometry(self, trace: Trace, size: tuple[int, int], *, is_checked: bool) -> OpenGeometry:
        """Its sample is a crop of the result's size, in a larger square frame."""
        side = max(map(hint, size))
        hints = {"src_w": side, "src_h": side, "crop_w": hint(size[0]), "crop_h": hint(size[1])}
        symbols = {
            name: trace.apply(name, (), hints.get(name, 0), lowest=int(is_checked and name in hints))
            for name in _GEOMETRY
        }
        strides = {
            plane: trace.apply(f"{name}_stride", (), 16 * side, lowest=0)
            for plane, name in self._planes.items()
        }
        return OpenGeometry(trace, self._form, self._taking.fit, size, strides, **symbols)

    def measures(self, trace: Trace, *, has_images: bool) -> dict[str, int]:
        sizes = self._tensors.checked_sizes(trace)
        geometry = self._geometry(trace, (sizes["W"], sizes["H"]), is_checked=False)
        geometry.require_valid()
        measures = {
            f"{name}_plane_bytes": geometry.plane_bytes(plane) for plane, name in self._planes.items()
        }
        measures |= self._tensors.shapes(sizes, has_images=has_images)
        del measures[f"{SRC}_bytes"]
        if self._taking.fit == LETTERBOX:
            measures |= dict(zip((f"picture_{each}" for each in "xywh"), geometry.picture(), strict=True))
        return measures

    def images(self) -> dict[str, Channel]:
        return self._tensors.images()

    def samples(self, *, on_gpu: bool) -> list[Sample]:
        """Resizing gives the bits of a copy too, so one kernel for copies is enough."""
        samples = self._tensors.samples(on_gpu=on_gpu)
        samples = [each for each in samples if not each.pinned] if on_gpu else samples[-1:]
        first = samples[0]
        about = "a crop that is not resized" + f", and {first.about}" * bool(first.multiples)
        return [first._replace(name=f"{first.name}_copy", about=about, is_copy=True), *samples]

    def describe(self, sample: Sample, elements: int, *, on_gpu: bool) -> Described:
        described = self._tensors.describe(sample, min(elements, MAX_SIDE**2), on_gpu=on_gpu)
        trace, work = described.trace, described.work
        geometry = self._geometry(trace, (work.sizes.get("W", 1), work.sizes.get("H", 1)), is_checked=True)
        lead = work.target.axes["W"].lead if "W" in work.target.axes else 0
        if sample.is_copy:
            geometry.require_copy(lead)
        loader = Sampling(
            self._coding.pixels,
            self._channels,
            COPY if sample.is_copy else self._taking.interpolation,
            starts_odd=False,
            has_short_rows=False,
            frames=FrameList(1, has_one_array=False),
            width=_COPIED_PATCH if sample.is_copy else _RESIZED_PATCH,
            orientation=self._form.orientation,
        )
        patches = Format(
            f"NHWC{loader.width}w", FLOAT32, pad={"W": (lead, 0)}, strides={"W": loader.patch_bytes}
        )
        work = replace(
            work,
            rule=replace(work.rule, loader=loader),
            inputs={**work.inputs, SRC: own_placement(storage_of(patches), work.sizes)},
        )
        values = {
            **described.values,
            **self._coding.numbers,
            **geometry.values(lead, loader.width),
            **{f"border{channel}": value for channel, value in enumerate(self._taking.border)},
        }
        spare_bytes = [values[f"row_bytes{plane}"] - WINDOW_BYTES for plane in self._planes]
        return described._replace(work=work, values=values, vectors_need=spare_bytes)

    def trials(self, *, on_gpu: bool) -> list[SelfTestTrial]:
        draw, pixels, trials = random.Random(0), self._form.pixels, []
        pool = pool_of(SRC, FLOAT32 if pixels.is_float else UINT8)
        results = self._tensors.trials(on_gpu=on_gpu, longest=MAX_SIDE // max(_TRIAL_SIDES))
        for turn in range(max(len(results), 16)):
            result = results[turn % len(results)]
            size = self._taking.size or (result.extents["w"], result.extents["h"])
            crop = draw.choice(_TRIAL_SIDES), draw.choice(_TRIAL_SIDES)
            if turn % 3 == 0 or max(placed(crop, size, self._taking.fit)) > MAX_SIDE:
                crop = size
            corner = [min(draw.randrange(3), MAX_SIDE - side) for side in crop]
            upright = [
                min(start + side + turn % 2, MAX_SIDE) for start, side in zip(corner, crop, strict=True)
            ]
            width, height = upright[:: -1 if self._form.orientation.transposes else 1]
            extents, inputs = dict(zip(_GEOMETRY, (width, height, *corner, *crop), strict=True)), {}
            for plane, name in self._planes.items():
                stride = least_stride(pixels, plane, width) + draw.choice([0, 4, 12])
                nbytes = plane_bytes(pixels, plane, width, height, stride)
                extents[f"{name}_stride"] = stride
                inputs[f"{name}_plane"] = Input(nbytes, pool.tobytes(), pool.itemsize)
            inputs |= {name: each for name, each in result.inputs.items() if name != SRC}
            trials.append(SelfTestTrial({**result.extents, **extents}, inputs, result.result_bytes))
        return trials

    def run(self, extents: Extents, inputs: Mapping[str, Any], out: Any) -> None:
        form, taking, planes, strides = self._form, self._taking, [], []
        width, height, *crop = (extents[name] for name in _GEOMETRY)
        for plane in form.pixels.planes:
            if name := self._planes.get(plane):
                planes.append(inputs[f"{name}_plane"])
                strides.append(extents[f"{name}_stride"])
            else:
                strides.append(least_stride(form.pixels, plane, width))
                planes.append(np.zeros(strides[-1] * height, np.uint8))
        frame = Frame(
            planes, form.pixel_format, width, height, strides=strides, matrix=form.matrix, range=form.range,
            rotate=form.orientation.rotate, mirror=form.orientation.mirror,
        )  # fmt: skip
        own = {each.name: extents[each.name] for each in self._tensors.extents}
        choices: dict[str, Any] = taking._asdict() | {"size": taking.size or (own["w"], own["h"])}
        dst = self._tensors.format_with(DST, own, inputs)
        from_frame(frame, dst, crop=crop, mean=self._options.mean, std=self._options.std, out=out, **choices)
