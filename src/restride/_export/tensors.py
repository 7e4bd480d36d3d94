"""The conversion of a tensor as a subject."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from restride._api import convert
from restride._base.arithmetic import ceil_div, round_up
from restride._base.dtypes import DType
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.symbols import Trace, hint, is_open
from restride._codegen.lower import Channel
from restride._describe.conversion import CHANNELS, OperandSpec, Request, describe_buffers
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, FILL, SIDES, SRC_SCALE, SRC_ZERO_POINT
from restride._export import wording
from restride._export.cases import channel_of
from restride._export.pools import pool_of
from restride._export.subject import Described, Extents, Input, Sample, SelfTestTrial, Subject
from restride._export.text import Parameter
from restride._format.formats import Format, declared_quant, format_of, read_sizes, storage_of
from restride._format.quant import is_array, with_values
from restride._format.storage import Sizes, Storage
from restride._plan import Options, read_call
from restride._runtime.arrays import ArrayType, library_of

_QUANTS = {SRC: (SRC_SCALE, SRC_ZERO_POINT), DST: (DST_SCALE, DST_ZERO_POINT)}
_SHORT_EXTENTS = {
    "C": [{"C": 1}, {"C": 3}, {"C": 4}],
    "OIHW": [{"H": 1, "W": 1}, {"H": 3, "W": 3}],
}
"""Pictures' channels and filters' taps are too few to fill a vector, and too common to do without one."""
_SHORT_LOOP, _GPU_MULTIPLE = 32, 8
_TRIAL_EXTENTS, _TRIAL_ELEMENTS, _GPU_TRIAL_ELEMENTS = (1, 2, 3, 5, 8, 19, 33, 70, 131), 1 << 18, 1 << 20
_IMAGE_SIDE = 2048
"""Every OpenCL device with images takes this many texels each way."""


class TensorSubject(Subject):
    aliases: Mapping[str, str] = {FILL: DST_ZERO_POINT}

    def __init__(self, src: Format, dst: Format, options: Options, *, is_tensor: bool = True) -> None:
        """Unless `is_tensor`, the source stands for frames."""
        if src.dtype is None:
            raise ArgumentTypeError(f"{src} has no dtype; give one, as in Format({src.layout!r}, 'uint8')")
        self._arrays: dict[str, DType] = {}
        """The operands that are parameters."""
        self._formats = {SRC: self._without_arrays(src, SRC), DST: self._without_arrays(dst, DST)}
        self._options, self._given = options, read_sizes(options.sizes or {})
        task, self._operands, _ = read_call(
            self._formats[SRC], self._formats[DST], options, None, has_out=False, is_tensor=is_tensor
        )
        if self._operands.on_device:
            raise ArgumentTypeError("mean and std become constants, so give them as numbers on the host")
        types = {SRC: ArrayType(ArraySpec.scalar(storage_of(src).element)), **self._operands.types()}
        request = task.request(types, list(self._given.values()))
        self._request = request._replace(has_same_quants=request.has_same_quants and not self._arrays)

        self._axes = [axis for axis in src.axes if axis not in self._given]
        self._forced = self._forced_extents(request)
        self._free = [axis for axis in self._axes if axis not in self._forced]
        self._least = self._least_extents()
        conversion = describe_buffers(self._request_at(self._least))
        self._src, self._dst, self.result_dtype = conversion.src, conversion.dst, conversion.dst.element
        self._values, rule = self._operands.values_for(conversion), conversion.work.rule
        self._arrays = {name: dtype for name, dtype in self._arrays.items() if rule.has(name)}
        self.may_be_empty = frozenset(axis.lower() for axis in self._free if axis in self._dst.pad)

        self.pointers = [
            Parameter("const void *", SRC, "the source"),
            Parameter("void *", DST, "the result, which must not overlap anything that is read"),
            *(
                wording.array_parameter(name, dtype, self._block(name))
                for name, dtype in self._arrays.items()
            ),
        ]
        self.extents = [wording.extent_parameter(axis, self._forced.get(axis)) for axis in self._axes]
        quants = {side: self._quant_text(side) for side in _QUANTS}
        self.facts = [
            ("From", wording.about_format(self._src)),
            ("To", wording.about_format(self._dst)),
            *[("Fixed", ", ".join(f"{axis} = {size}" for axis, size in self._given.items()))]
            * bool(self._given),
            (
                "Values",
                wording.about_values(rule, options, self._formats, self._arrays)
                + wording.about_padding(rule, self._dst),
            ),
        ]
        self.result_options = wording.format_options("--to", "--dtype", "--quant", self._dst, quants[DST])
        self.options = [
            *wording.format_options("--from", "--from-dtype", "--from-quant", self._src, quants[SRC]),
            *self.result_options,
            *wording.value_options(options),
        ]

    def _without_arrays(self, fmt: Format, side: str) -> Format:
        """Of an array with a value for each block, only the dtype counts."""
        if (quant := declared_quant(fmt)) is None:
            return fmt
        values = []
        for name, given, stand_in in zip(_QUANTS[side], (quant.scale, quant.zero_point), (1, 0), strict=True):
            if is_array(given) and quant.block and np.ndim(given):
                given = np.asarray(given) if isinstance(given, (list, tuple)) else given
                library = library_of(given)
                dtype = self._arrays[name] = library.spec(library.view(given, None)).dtype
                if dtype.bits < 8 or not (dtype.is_integer or (stand_in and dtype.kind == "float")):
                    wanted = "real numbers" if stand_in else "integers"
                    raise ArgumentTypeError(
                        f"{name} has dtype {dtype}, but must hold {wanted} of 8 bits or more"
                    )
                given = np.full((1,) * len(quant.block), stand_in, dtype.to_numpy())
            elif is_array(given) and math.prod(np.shape(given)) == 1:
                given = np.asarray(given).item()
            values.append(given)
        return format_of(storage_of(fmt), with_values(quant, *values))

    def _block(self, operand: str) -> Mapping[str, int]:
        quant = self._formats[SIDES[operand]].quant
        return quant.block if quant else {}

    def _quant_text(self, side: str) -> str:
        quant = declared_quant(self._formats[side])
        return wording.quant_text(quant, [self._arrays.get(name) for name in _QUANTS[side]]) if quant else ""

    def _forced_extents(self, request: Request) -> dict[str, int]:
        """Those that are left open, but can have only one value."""
        units = [axis for side in (request.src, request.dst) if side.preset for axis in side.preset.unit_axes]
        forced = {axis: 1 for axis in self._axes if axis in units or axis not in request.dst.axes}
        for spec in request.operands:
            if spec.name not in SIDES and spec.block and CHANNELS in self._axes:
                forced.setdefault(CHANNELS, spec.array.shape[0])
        return forced

    def _least_extents(self) -> dict[str, int]:
        """A texture's rows may have to be whole texels."""
        tried = [
            dict.fromkeys(self._free, extent)
            for extent in (1, self._request.src.texel, self._request.dst.texel)
        ]
        least = next(filter(self._fit, tried), tried[0])
        self._check(least)
        return least

    def _sizes(self, free: Sizes) -> dict[str, int]:
        axes = (*self._request.src.axes, *self._request.dst.axes)
        return dict.fromkeys(axes, 1) | self._given | self._forced | {**free}

    def _request_at(self, free: Sizes) -> Request:
        sizes = self._sizes(free)

        def passed(spec: OperandSpec) -> OperandSpec:
            shape = [ceil_div(sizes[axis], extent) for axis, extent in spec.block]
            return spec._replace(array=ArraySpec.dense(shape, self._arrays[spec.name]), is_on_host=False)

        operands = (passed(spec) if spec.name in self._arrays else spec for spec in self._request.operands)
        return self._request._replace(sizes=tuple(sizes.items()), operands=tuple(operands))

    def _check(self, free: Sizes) -> None:
        conversion = describe_buffers(self._request_at(free))
        for side in (conversion.src, conversion.dst):
            side.check_sizes(conversion.sizes)
            side.shape(conversion.sizes)
            if side.nbytes(conversion.sizes) > 1 << 59:
                raise ArgumentError("a tensor of these sizes is too large to address")

    def _fit(self, free: Sizes) -> bool:
        try:
            self._check(free)
        except ArgumentError:
            return False
        return True

    def measures(self, trace: Trace, *, has_images: bool) -> dict[str, int]:
        return self.shapes(self.checked_sizes(trace), has_images=has_images)

    def checked_sizes(self, trace: Trace) -> dict[str, int]:
        """With symbols for the parameters, and guards for those that can have only one value."""
        sizes = self._sizes({})
        for axis in self._axes:
            sizes[axis] = trace.apply(axis.lower(), (), self._least.get(axis, sizes[axis]), lowest=0)
            if axis in self._forced:
                trace.require(sizes[axis] - self._forced[axis])
        return sizes

    def shapes(self, sizes: Sizes, *, has_images: bool) -> dict[str, int]:
        measures = {}
        for name, side in ((SRC, self._src), (DST, self._dst)):
            measures[f"{name}_bytes"] = side.nbytes(sizes)
            if side.is_texture and not side.has_gaps:
                height, width, _ = side.shape(sizes)
                measures |= {f"{name}_width": width, f"{name}_height": height} if has_images else {}
        for name, dtype in self._arrays.items():
            blocks = (ceil_div(sizes[axis], extent) for axis, extent in self._block(name).items())
            measures[f"{name}_bytes"] = dtype.size * math.prod(blocks)
        return measures

    def images(self) -> dict[str, Channel]:
        sides = {SRC: self._src, DST: self._dst}
        return {name: channel for name, side in sides.items() if (channel := channel_of(side))}

    def samples(self, *, on_gpu: bool) -> list[Sample]:
        sides = (self._src, self._dst)
        fastest = {_outer_axes(side)[-1] for side in sides if side.axes}
        samples = [
            Sample(
                "".join(f"_{axis.lower()}{extent}" for axis, extent in short.items()),
                " and ".join(f"{axis.lower()} = {extent}" for axis, extent in short.items()),
                {axis.lower(): extent for axis, extent in short.items()},
            )
            for axes, shorts in _SHORT_EXTENTS.items()
            for short in shorts
            if {*axes} <= {*self._src.axes} and short.keys() & fastest and self._makes_short_loop(short)
        ]
        multiples = {}
        for axis in self._free:
            steps = (piece.step for side in sides for piece in side.layout.pieces if piece.axis == axis)
            multiple = math.lcm(
                *steps, *self._whole_bytes(axis), _GPU_MULTIPLE if on_gpu and axis in fastest else 1
            )
            if multiple > 1 and all(axis not in side.pad for side in sides):
                multiples[axis.lower()] = multiple
        if multiples and self._fit(self._least | {name.upper(): each for name, each in multiples.items()}):
            about = " and ".join(f"{name} a multiple of {each}" for name, each in multiples.items())
            samples.append(Sample("_whole", about, multiples=multiples))
        return [*samples, Sample()]

    def _whole_bytes(self, axis: str) -> list[int]:
        """What must divide an extent if elements that share bytes are to move as vectors."""
        packed = [side for side in (self._src, self._dst) if side.packing.per_byte > 1]
        runs = [side.packing.per_byte for side in packed if side.layout.pieces[-1].axis == axis]
        return runs + [self._block(name).get(axis, 1) for name in self._arrays if packed]

    def _makes_short_loop(self, short: Sizes) -> bool:
        if not (short.keys() <= {*self._free} and self._fit(self._least | {**short})):
            return False
        trace, hints = Trace(), dict.fromkeys(self._free, _SHORT_LOOP + 1)
        hints = (hints if self._fit(hints) else self._least) | {**short}
        free = {axis: trace.variable(axis, extent) for axis, extent in hints.items()}
        loops = describe_buffers(self._request_at(free)).work.nest.loops
        return any(is_open(loop.extent) and hint(loop.extent) <= _SHORT_LOOP for loop in loops)

    def _typical(self, sample: Sample, elements: int) -> dict[str, int]:
        """Extents of about so many elements in all, of which the fastest axes get most."""
        pinned = {name.upper(): extent for name, extent in sample.pinned.items()}
        multiples = {
            axis: math.lcm(sample.multiples.get(axis.lower(), 1), self._least[axis]) for axis in self._free
        }
        sizes = multiples | pinned
        ranks = {
            axis: min(order[::-1].index(axis) for order in map(_outer_axes, (self._src, self._dst)))
            for axis in self._free
            if axis not in pinned
        }
        growing = [
            axis for axis in sorted(ranks, key=ranks.__getitem__) for _ in range(1 if ranks[axis] else 2)
        ]
        while growing and math.prod(self._sizes(sizes).values()) < elements:
            axis = growing.pop(0)
            larger = sizes | {axis: 2 * sizes[axis] + multiples[axis]}
            if self._fit(larger) and 0 not in self._given.values():
                sizes, growing = larger, [*growing, axis]
        return sizes

    def _past_all_blocks(self, sample: Sample, sizes: dict[str, int]) -> dict[str, int]:
        """A nest leaves out the digits that its sample does not reach, and is then right only for short axes."""
        for axis in [axis for axis in sizes if axis.lower() not in sample.pinned]:
            pieces = (piece for side in (self._src, self._dst) for piece in side.layout.pieces)
            steps = [piece.step for piece in pieces if piece.axis == axis]
            steps += [self._block(name).get(axis, 1) for name in self._arrays]
            period = math.lcm(*steps, sample.multiples.get(axis.lower(), 1), self._least[axis])
            if sizes[axis] <= period and self._fit(larger := sizes | {axis: sizes[axis] + 2 * period}):
                sizes = larger
        return sizes

    def describe(self, sample: Sample, elements: int, *, on_gpu: bool) -> Described:
        trace, free = Trace(), {}
        for axis, extent in self._past_all_blocks(sample, self._typical(sample, elements)).items():
            name = axis.lower()
            free[axis] = trace.variable(name, extent)
            if name in sample.pinned:
                free[axis] = int(free[axis])
            elif multiple := sample.multiples.get(name):
                trace.require(free[axis] % multiple)
                free[axis] = multiple * trace.variable(f"{name} / {multiple}", extent // multiple)
        self.shapes(self._sizes(free), has_images=False)
        given, conversion = set(trace.guards), describe_buffers(self._request_at(free))
        values = {name: data for name, data in self._values.items() if name not in self._arrays}
        return Described(trace, conversion, conversion.work, values, given)

    def trials(self, *, on_gpu: bool, longest: float = math.inf) -> list[SelfTestTrial]:
        draw, found = random.Random(0), [self._least]
        for sample in self.samples(on_gpu=on_gpu):
            found.append(self._typical(sample, _GPU_TRIAL_ELEMENTS if on_gpu else _TRIAL_ELEMENTS))
            for _ in range(8):
                sizes = {
                    axis: sample.pinned.get(name := axis.lower())
                    or round_up(draw.choice(_TRIAL_EXTENTS), sample.multiples.get(name, 1))
                    for axis in self._free
                }
                found += [sizes] * (math.prod(sizes.values()) <= _TRIAL_ELEMENTS and self._fit(sizes))
        pools = {SRC: pool_of(SRC, self._src.element)}
        pools |= {name: pool_of(name, dtype, self._side_dtype(name)) for name, dtype in self._arrays.items()}
        distinct = {tuple(each.values()): each for each in found}.values()
        return [
            self._trial(free, pools)
            for free in distinct
            if free == self._least
            or (max(free.values()) <= longest and (not on_gpu or self._fits_images(free)))
        ]

    def _fits_images(self, free: Sizes) -> bool:
        measures = self.shapes(self._sizes(free), has_images=True)
        return all(side <= _IMAGE_SIDE for name, side in measures.items() if not name.endswith("bytes"))

    def _side_dtype(self, operand: str) -> DType:
        return (self._src if SIDES[operand] == SRC else self._dst).element

    def _trial(self, free: Sizes, pools: Mapping[str, Any]) -> SelfTestTrial:
        sizes, request = self._sizes(free), self._request_at(free)
        nbytes = {SRC: self._src.nbytes(sizes)} | {spec.name: spec.array.nbytes for spec in request.operands}
        inputs = {name: Input(nbytes[name], pool.tobytes(), pool.itemsize) for name, pool in pools.items()}
        return SelfTestTrial(
            {axis.lower(): sizes[axis] for axis in self._axes}, inputs, self._dst.nbytes(sizes)
        )

    def format_with(self, side: str, extents: Extents, inputs: Mapping[str, Any]) -> Format:
        """With these bytes in the arrays of its `Quant`."""
        request = self._request_at({name.upper(): extent for name, extent in extents.items()})
        shapes = {spec.name: spec.array.shape for spec in request.operands}
        if quant := declared_quant(self._formats[side]):
            scale, zero_point = (
                inputs[name].view(self._arrays[name].to_numpy()).reshape(shapes[name])
                if name in inputs
                else given
                for name, given in zip(_QUANTS[side], (quant.scale, quant.zero_point), strict=True)
            )
            quant = with_values(quant, scale, zero_point)
        return format_of(self._src if side == SRC else self._dst, quant)

    def run(self, extents: Extents, inputs: Mapping[str, Any], out: Any) -> None:
        free = {name.upper(): extent for name, extent in extents.items()}
        formats = [self.format_with(side, extents, inputs) for side in (SRC, DST)]
        _, _, mean, std, rounding, saturate, *_ = self._options
        rules: dict[str, Any] = {"mean": mean, "std": std, "rounding": rounding, "saturate": saturate}
        convert(inputs[SRC], *formats, sizes=self._sizes(free), out=out, **rules)


def _outer_axes(side: Storage) -> list[str]:
    """Slowest first."""
    return [piece.axis for piece in side.layout.pieces if piece.size is None]
