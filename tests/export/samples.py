"""Exports, each with calls at several extents and the oracle's answers, and a program that makes those calls."""

import math
import os
import random
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import restride as rs
from tests.export.toolchains import run
from tests.support import oracle
from tests.support.cases import EXTENTS, default_fill, random_layout, random_rules

_MOST_ELEMENTS = 150_000

# Each call is: the export's number, its parts, and counted lists of extents and of buffers, the result's last.
_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
%s
static int64_t next(void) {
  int64_t number;
  if (!fread(&number, sizeof number, 1, stdin)) exit(0);
  return number;
}

int main(void) {
  for (;;) {
    const int64_t which = next(), parts = next(), lead = next();
    int64_t e[32] = {0}, bytes = 0, count = next();
    unsigned char *b[8] = {0};
    int status = 0;
    for (int i = 0; i < count; ++i) e[i] = next();
    count = next();
    for (int i = 0; i < count; ++i) {
      bytes = next();
      b[i] = (unsigned char *)malloc(bytes + lead) + lead;
      if (bytes && !fread(b[i], bytes, 1, stdin)) return 1;
    }
    (void)e;
    for (int64_t part = parts - 1; part >= 0 && !status; --part) {
%s
    }
    if (status) return fprintf(stderr, "export %%d returned %%d", (int)which, status), 1;
    fwrite(b[count - 1], 1, bytes, stdout);
    for (int i = 0; i < count; ++i) free(b[i] - lead);
  }
}
"""


class Call(NamedTuple):
    extents: list
    inputs: list
    expected: np.ndarray


@dataclass
class Sample:
    src: object
    dst: object
    options: dict
    calls: list = field(default_factory=list, repr=False)
    sources: int = 1
    """So many of the inputs come before the result among the arguments."""

    def export(self, folder, name, **more):
        return rs.export(folder, self.src, self.dst, name=name, **self.options, **more)


class FrameSample(Sample):
    def export(self, folder, name, **more):
        return rs.export_frame(folder, self.src, self.dst, name=name, **self.options, **more)


def effort():
    """A factor for the number of random exports."""
    return int(os.environ.get("RESTRIDE_TEST_EFFORT", "1"))


def check_samples(samples, toolchain, folder):
    """All are linked into one program, whose buffers end where their memory does."""
    toolchain.check_installed()
    sources = [sample.export(folder, f"f{index}")[1] for index, sample in enumerate(samples)]
    includes = "".join(f'#include "f{index}.h"\n' for index in range(len(samples)))
    cases = "\n".join(_case(index, sample) for index, sample in enumerate(samples))
    (folder / "main.c").write_text(_DRIVER % (includes + _POINTER, cases))
    program = toolchain.build([*sources, folder / "main.c"], folder / "main")
    calls = [(index, call) for index, sample in enumerate(samples) for call in sample.calls]
    results = run(*program, input=b"".join(_request(turn, *each) for turn, each in enumerate(calls)))
    for index, call in calls:
        result, results = results[: call.expected.nbytes], results[call.expected.nbytes :]
        try:
            oracle.assert_same(np.frombuffer(result, call.expected.dtype), call.expected.reshape(-1))
        except AssertionError as error:
            raise AssertionError(f"{samples[index]} at {call.extents}: {error}") from None
    assert calls
    assert not results


_POINTER = """
#ifdef __cplusplus
struct ANY { void *at; ANY(void *p) : at(p) {} template <class T> operator T *() { return (T *)at; } };
#else
#define ANY(p) ((void *)(p))
#endif
"""


def _case(index, sample):
    call = sample.calls[0]
    order = list(range(len(call.inputs)))
    order.insert(sample.sources, len(order))
    arguments = ", ".join(
        [*(f"ANY(b[{each}])" for each in order), *(f"e[{i}]" for i in range(len(call.extents)))]
    )
    whole, part = f"f{index}({arguments})", f"f{index}_part({arguments}, part, parts)"
    return f"      if (which == {index}) status = parts == 1 ? {whole} : {part};"


def _request(turn, index, call):
    numbers = [
        index,
        (1, 3, 1, 7)[turn % 4],
        turn % 3,
        len(call.extents),
        *call.extents,
        len(call.inputs) + 1,
    ]
    buffers = [*(each.tobytes() for each in call.inputs), b"\xa5" * call.expected.nbytes]
    counted = (struct.pack("<q", len(each)) + each for each in buffers)
    return struct.pack(f"<{len(numbers)}q", *numbers) + b"".join(counted)


class Side(NamedTuple):
    layout: oracle.Layout
    dtype: str
    quant: rs.Quant | None = None
    bitorder: str = "little"
    fill: object = None

    @property
    def format(self):
        options = {"pad": self.layout.pad, "bitorder": self.bitorder, "quant": self.quant, "fill": self.fill}
        return rs.Format(self.layout.text, self.dtype, **options)

    def stored(self, array):
        return oracle.pack_bits(array, self.bitorder) if self.dtype in oracle.PACKED else array

    def quant_at(self, rng, sizes):
        """With new values in its arrays."""
        if not (self.quant and self.quant.block):
            return self.quant
        shape = [-(-sizes[axis] // extent) for axis, extent in self.quant.block.items()]
        scale, zero_point = rng.uniform(0.3, 9, shape).astype(self.quant.scale.dtype), self.quant.zero_point
        if np.ndim(zero_point):
            zero_point = oracle.random_values(rng, shape, self.dtype).astype(zero_point.dtype)
        return rs.Quant(scale, zero_point, self.quant.block)


def sample_of(src, dst, all_sizes, fixed=(), **rules):
    """Each of `all_sizes` is a call. C comes first in them."""
    options = {"sizes": {axis: all_sizes[0][axis] for axis in fixed}, **rules}
    sample, rng = Sample(src.format, dst.format, options), np.random.default_rng(0)
    for sizes in all_sizes:
        axes, quants = list(sizes), [side.quant_at(rng, sizes) for side in (src, dst)]
        steps = {
            step: [
                oracle.per_element(values, quant.block, sizes) for values in (quant.scale, quant.zero_point)
            ]
            for step, quant in zip(("dequantise", "quantise"), quants, strict=True)
            if quant
        }
        steps |= {
            name: np.reshape(value, [-1] + [1] * (len(axes) - 1)) if name in ("mean", "std") else value
            for name, value in rules.items()
        }
        logical = oracle.random_values(rng, list(sizes.values()), src.dtype)
        x = src.layout.pack(logical, axes, oracle.random_values(rng, [], src.dtype))
        fill = dst.fill or default_fill(dst.layout, quants[1], sizes)
        expected = dst.layout.pack(oracle.convert_values(logical, dst.dtype, **steps), axes, fill)
        arrays = [
            each for quant in quants if quant for each in (quant.scale, quant.zero_point) if np.ndim(each)
        ]
        extents = [sizes[axis] for axis in src.format.axes if axis not in fixed]
        sample.calls.append(Call(extents, [src.stored(x), *arrays], dst.stored(expected)))
    return sample


def random_sample(seed):
    draw = random.Random(seed)
    while True:
        axes = ["C", *draw.sample("DNHW", draw.choice([0, 1, 1, 2, 2, 3]))]
        layouts = [random_layout(draw, axes) for _ in range(2)]
        if draw.random() < 0.4:
            layouts[draw.randrange(2)] = oracle.Layout.plain(draw.sample(axes, len(axes)))
        first = {axis: draw.choice(EXTENTS[:14]) for axis in axes}
        if _fits(layouts, first):
            break
    is_quantised = draw.random() < 0.35
    names = _random_dtypes(draw, is_quantised=is_quantised)
    src, dst = (
        Side(
            layout,
            name,
            _random_quant(draw, axes, name) if is_quantised and name not in oracle.FLOATS[:4] else None,
            draw.choice(["little", "big"]),
        )
        for layout, name in zip(layouts, names, strict=True)
    )
    rules = random_rules(draw, np.random.default_rng(seed), first["C"]) if names[0] in oracle.NUMBERS else {}
    per_channel = any(len(rules.get(name, ())) > 1 for name in ("mean", "std"))
    fixed = [axis for axis in axes if draw.random() < 0.3 or (axis == "C" and per_channel)]
    others = (first | {axis: draw.choice(EXTENTS) for axis in axes if axis not in fixed} for _ in range(30))
    all_sizes = [first, *[each for each in others if _fits(layouts, each)][:7]]
    return sample_of(src, dst._replace(fill=draw.choice([None, None, 1])), all_sizes, fixed, **rules)


def _fits(layouts, sizes):
    shapes = (rs.Format(each.text, pad=each.pad).shape(sizes) for each in layouts)
    return max(map(math.prod, shapes)) <= _MOST_ELEMENTS


def _random_dtypes(draw, *, is_quantised):
    if is_quantised:
        codes = [*oracle.PACKED, "int8", "uint8", "int8", "uint8", "int16", "int32", "float8_e4m3fn"]
        code, other, real = draw.choice(codes), draw.choice(codes), draw.choice(oracle.FLOATS[:4])
        return draw.choice([(real, code), (code, real), (code, other)])
    given = draw.choice([*oracle.NUMBERS, "uint8", "float32", "complex128"])
    return given, given if given == "complex128" or draw.random() < 0.3 else draw.choice(oracle.NUMBERS)


def _random_quant(draw, axes, name):
    block = {
        axis: draw.choice([1, 1, 4, 32]) for axis in draw.sample(axes, draw.randint(0, min(2, len(axes))))
    }
    zero_point = 0 if name in oracle.FLOATS else draw.randint(0, 1)
    if not block:
        return rs.Quant(float(np.float32(draw.uniform(0.3, 9))), zero_point)
    shape = [1] * len(block)
    if name not in oracle.FLOATS and draw.random() < 0.5:
        zero_point = np.zeros(shape, "int8" if name in oracle.PACKED else name)
    scale = np.ones(shape, oracle.numpy_dtype(draw.choice(["float32", "float16", "bfloat16"])))
    return rs.Quant(scale, zero_point, block)
