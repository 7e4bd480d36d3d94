"""Random calls with ids, or with scales to find, each with its right answer from the oracle."""

import math
import random

import ml_dtypes
import numpy as np

import restride as rs
from tests.support import oracle
from tests.support.backends import POISON, Placed
from tests.support.cases import default_fill, random_layout, random_rules, restrided

EXTENTS = [1, 2, 3, 4, 5, 8, 12, 16, 24, 32, 33, 64, 96, 128]
FLOAT_CODES = ["float8_e4m3fn", "float8_e5m2"]


def poisoned(like):
    return np.frombuffer(bytes([POISON]) * like.nbytes, like.dtype).reshape(like.shape).copy()


def _layouts(draw, most_elements):
    while True:
        axes = ["C", *draw.sample("BHT", draw.randint(0, 3))]
        sizes = {axis: draw.choice(EXTENTS) for axis in axes}
        src, dst = (
            random_layout(draw, axes)
            if draw.random() < 0.6
            else oracle.Layout.plain(draw.sample(axes, len(axes)))
            for _ in range(2)
        )
        if all(
            math.prod(rs.Format(each.text, pad=each.pad).shape(sizes)) <= most_elements for each in (src, dst)
        ):
            return axes, sizes, src, dst


def _slots(draw, count, extent):
    slots = draw.sample(range(extent), count)
    return np.array([-1 if draw.random() < 0.2 else slot for slot in slots], draw.choice(["int32", "int64"]))


def _taken(values, axes, ids):
    """Of a logical tensor, or of an operand that broadcasts against one."""
    for axis, chosen in ids.items():
        if np.ndim(values) and values.shape[axes.index(axis)] > 1:
            values = values.take(chosen, axes.index(axis))
    return values


def scattered(values, into, axes, slots):
    kept = {axis: np.flatnonzero(chosen >= 0) for axis, chosen in slots.items()}
    source = np.ix_(*(kept.get(axis, range(extent)) for axis, extent in zip(axes, values.shape, strict=True)))
    target = np.ix_(
        *(
            slots[axis][kept[axis]] if axis in slots else range(extent)
            for axis, extent in zip(axes, values.shape, strict=True)
        )
    )
    into[target] = values[source]
    return into


def _written(layout, sizes, slots):
    """Which stored elements belong to the slots: all that lies at those positions, padding of other axes included."""
    mask = True
    for axis, chosen in slots.items():
        pieces = [piece if piece[0] == axis else (piece[0], piece[1] and 1, 1) for piece in layout.pieces]
        along = np.isin(np.arange(sizes[axis]), chosen).reshape([-1 if each == axis else 1 for each in sizes])
        mask = mask & oracle.Layout(pieces, {axis: layout.pad.get(axis, (0, 0))}).pack(
            along, list(sizes), False
        )
    return mask


def _stored(array):
    return oracle.pack_bits(array) if array.dtype.name in oracle.PACKED else array


def _before_and_after(layout, sizes, slots, packed, rng):
    before = oracle.random_values(rng, packed.shape, packed.dtype.name)
    after = before.copy()
    np.copyto(
        after.view(f"V{after.itemsize}"),
        packed.view(f"V{after.itemsize}"),
        where=_written(layout, sizes, slots),
    )
    return _stored(before), _stored(after)


def _shares_bytes(layout, sizes, dtype, axes):
    """Whether a position of one of these axes may start inside a byte."""
    shape = rs.Format(layout.text, pad=layout.pad).shape(sizes)
    starts = (math.prod(shape[at + 1 :]) for at, piece in enumerate(layout.pieces) if piece[0] in axes)
    return dtype in oracle.PACKED and any(start % 4 for start in starts)


def _quant(draw, rng, sizes, dtype):
    block = {
        axis: draw.choice([1, 1, 1, 3, 8, 32])
        for axis in draw.sample(list(sizes), draw.randint(0, min(2, len(sizes))))
    }
    shape = [-(-sizes[axis] // extent) for axis, extent in block.items()]
    zero_point = 0 if dtype in FLOAT_CODES else rng.integers(0, 2, draw.choice([shape, []]), "int8")
    return rs.Quant(np.asarray(rng.uniform(0.3, 9, shape), "float32"), zero_point, block)


def check_random_ids(seed, backend, most_elements=30_000, target=None):
    """With a target, from one back end to another."""
    target = target or backend
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    axes, sizes, src, dst = _layouts(draw, most_elements)
    real, code = draw.choice(oracle.FLOATS[:4]), draw.choice([*FLOAT_CODES, "int8", "uint8", "int4", "uint2"])
    given, wanted = draw.choice(
        [
            (real, real),
            (real, real),
            (real, "float32"),
            (real, code),
            (code, real),
            (code, code),
            ("complex128",) * 2,
        ]
    )
    src_sizes, dst_sizes, ids, slots = dict(sizes), dict(sizes), {}, {}
    for axis in draw.sample(axes, min(draw.choice([1, 1, 1, 2]), len(axes))):
        count = draw.choice([sizes[axis], draw.randint(1, sizes[axis])])
        reads, writes = draw.choice([(True, False), (False, True), (True, True)])
        if (writes and _shares_bytes(dst, dst_sizes, wanted, [axis])) or (
            (slots or ids) and wanted in oracle.PACKED
        ):
            if ids or slots:
                continue
            reads, writes = True, False
        if reads:
            ids[axis] = rng.integers(0, sizes[axis], count).astype(draw.choice(["int32", "int64"]))
        if writes:
            slots[axis] = _slots(draw, count, sizes[axis])
        src_sizes[axis], dst_sizes[axis] = (sizes[axis] if each else count for each in (reads, writes))

    steps, quants = {}, []
    for step, dtype, whole, chosen in (
        ("dequantise", given, src_sizes, ids),
        ("quantise", wanted, dst_sizes, slots),
    ):
        quants.append(
            quant := _quant(draw, rng, whole, dtype) if dtype == code and draw.random() < 0.7 else None
        )
        if quant:
            steps[step] = [
                _taken(oracle.per_element(each, quant.block, whole), axes, chosen)
                for each in (quant.scale, quant.zero_point)
            ]
    logical = oracle.random_values(rng, list(src_sizes.values()), given)
    taken = _taken(logical, axes, ids)
    taken = np.broadcast_to(taken, [len(ids[axis]) if axis in ids else src_sizes[axis] for axis in axes])
    rules = random_rules(draw, rng, taken.shape[0]) if given != "complex128" and draw.random() < 0.5 else {}
    per_channel = {
        name: np.reshape(rules[name], [-1] + [1] * (len(axes) - 1)) for name in rules.keys() & {"mean", "std"}
    }
    converted = oracle.convert_values(taken, wanted, **(rules | per_channel), **steps)
    whole = scattered(converted, np.zeros(list(dst_sizes.values()), converted.dtype), axes, slots)
    packed = dst.pack(whole, axes, default_fill(dst, quants[1], dst_sizes))
    before, expected = _before_and_after(dst, dst_sizes, slots, packed, rng)

    def placed(array, where=backend):
        return Placed(
            where,
            array if array.ndim == 1 else restrided(draw, array),
            lead=draw.choice([0, 0, 0, 16, array.itemsize, 1]),
            at_end=draw.random() < 0.5,
        )

    x, out = (
        placed(_stored(src.pack(logical, axes, oracle.random_values(rng, [], given)))),
        placed(before, target),
    )
    index, out_index = (
        {axis: draw.choice([where.put, where.put, np.ndarray.tolist])(each) for axis, each in chosen.items()}
        for where, chosen in ((backend, ids), (target, slots))
    )
    formats = [
        rs.Format(layout.text, dtype, pad=layout.pad, quant=quant)
        for layout, dtype, quant in zip((src, dst), (given, wanted), quants, strict=True)
    ]
    rs.convert(x.array, *formats, sizes=sizes, index=index, out=out.array, out_index=out_index, **rules)
    oracle.assert_same(out.read(), expected)


def scales_of(values, axes, block, dtype, symmetric):
    """The scales and the zero points of a logical tensor."""
    values = values.astype(np.float32)
    shape = [-(-values.shape[axes.index(axis)] // extent) for axis, extent in block.items()]
    numbers = oracle.per_element(
        np.arange(math.prod(shape)).reshape(shape), block, dict(zip(axes, values.shape, strict=True))
    )
    high, low = np.zeros((2, math.prod(shape)), np.float32)
    np.maximum.at(high, np.broadcast_to(numbers, values.shape), values)
    np.minimum.at(low, np.broadcast_to(numbers, values.shape), values)
    info = (ml_dtypes.finfo if "float" in dtype else ml_dtypes.iinfo)(oracle.numpy_dtype(dtype))
    middle = (int(info.max) + 1) // 2 if dtype.startswith("u") else 0
    length, levels = (
        (np.maximum(high, -low), float(info.max) - middle)
        if symmetric
        else (high - low, float(info.max) - float(info.min))
    )
    scales = np.where(length == 0, np.float32(1), length / np.float32(levels))
    if symmetric:
        return scales.reshape(shape), middle
    zero_points = np.clip(
        np.rint(-low / scales).astype(np.int64) + int(info.min), int(info.min), int(info.max)
    )
    return scales.reshape(shape), zero_points.reshape(shape).astype(
        dtype if dtype not in oracle.PACKED else dtype[:-1] + "8"
    )


def check_random_scales(seed, backend, most_elements=30_000):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    axes, sizes, src, dst = _layouts(draw, most_elements)
    given = draw.choice([*oracle.FLOATS[1:4] * 3, "float64", "int16", "float8_e5m2"])
    wanted = draw.choice(
        [*FLOAT_CODES * 2, "int8", "int8", "uint8", "int4", "uint4", "int2", "int16", "int32"]
    )
    symmetric = wanted in FLOAT_CODES or draw.random() < 0.5
    block = {
        axis: draw.choice([1, 1, 1, 1, 3, 8, 32])
        for axis in draw.sample(axes, draw.randint(0, min(2, len(axes))))
    }
    single = [
        axis
        for axis, extent in block.items()
        if extent == 1 and not _shares_bytes(dst, sizes, wanted, [axis])
    ]
    slots = {
        axis: _slots(draw, draw.randint(1, sizes[axis]), sizes[axis]) for axis in single[: draw.randint(0, 1)]
    }
    counts = sizes | {axis: len(chosen) for axis, chosen in slots.items()}

    logical = rng.normal(draw.choice([0, 0, 3]), 1, list(counts.values())) * draw.choice([1e-3, 1, 300])
    logical[rng.random(len(logical)) < 0.2] = draw.choice([0.0, -0.0])
    logical = logical.astype(oracle.numpy_dtype(given))
    found = scales_of(logical, axes, block, wanted, symmetric)
    converted = oracle.convert_values(
        logical, wanted, quantise=[oracle.per_element(each, block, counts) for each in found]
    )
    shape = [-(-sizes[axis] // extent) for axis, extent in block.items()]
    wholes = [
        scattered(each, poisoned(np.empty(shape, each.dtype)), list(block), slots)
        if slots and np.ndim(each)
        else each
        for each in found
    ]
    whole = scattered(converted, np.zeros(list(sizes.values()), converted.dtype), axes, slots)
    packed = dst.pack(whole, axes, default_fill(dst, rs.Quant(wholes[0], wholes[1], block), sizes))
    before, expected = _before_and_after(dst, sizes, slots, packed, rng)

    def placed(array, leads=(0, 0, 0, 16, 1)):
        return Placed(
            backend,
            array if array.ndim == 1 else restrided(draw, array),
            lead=draw.choice([*leads, array.itemsize]),
            at_end=draw.random() < 0.5,
        )

    x = placed(src.pack(logical, axes, oracle.random_values(rng, [], given)))
    names, answers = ["out", "scales", "zero_points"], [expected, *map(np.asarray, wholes[: 2 - symmetric])]
    outs = {
        name: placed(before) if name == "out" else placed(poisoned(answer), [0])
        for name, answer in zip(names, answers, strict=False)
        if slots or draw.random() < 0.5
    }
    codes, quant = rs.quantize(
        x.array,
        rs.Format(src.text, pad=src.pad),
        rs.Format(dst.text, pad=dst.pad),
        dtype=wanted,
        block=block,
        symmetric=symmetric,
        sizes=sizes,
        out_index={axis: backend.put(chosen) for axis, chosen in slots.items()},
        **{name: each.array for name, each in outs.items()},
    )
    assert dict(quant.block) == block
    assert not symmetric or (quant.zero_point or 0) == found[1]
    for name, array, answer in reversed(
        list(zip(names, (codes, quant.scale, quant.zero_point), answers, strict=False))
    ):
        assert name not in outs or array is outs[name].array
        oracle.assert_same(
            np.atleast_1d(outs[name].read() if name in outs else backend.get(array)), np.atleast_1d(answer)
        )


def check_stream(seed, backend, calls=12):
    """One kind of call with ever new extents, so that most take a program that was made for others."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    src, dst = draw.choices(["THD", "HTD", "DHT", "TH4tD", "THD4t8d", "THD16t"], k=2)
    block = draw.choice([{"T": 1, "H": 1}, {"T": 1}, {"D": 1}, {"T": 1, "D": 32}, {}])
    dtype, changing = draw.choice(["int8", "uint4", *FLOAT_CODES]), draw.sample("THD", draw.randint(1, 3))
    symmetric, sizes = dtype in FLOAT_CODES or draw.random() < 0.5, {"T": 32, "H": 4, "D": 128}
    for _ in range(calls):
        sizes |= {axis: draw.choice(EXTENTS) for axis in changing}
        logical = rng.standard_normal(list(sizes.values())).astype(np.float16)
        x = Placed(backend, rs.convert(logical, "THD", src)).array
        codes, quant = rs.quantize(x, src, dst, dtype=dtype, block=block, symmetric=symmetric, sizes=sizes)
        scales, zero_points = scales_of(logical, list("THD"), block, dtype, symmetric)
        oracle.assert_same(np.atleast_1d(backend.get(quant.scale)), np.atleast_1d(scales))
        expected = rs.convert(
            logical, "THD", rs.Format(dst, dtype, quant=rs.Quant(scales, zero_points, block))
        )
        oracle.assert_same(backend.get(codes), expected)

        count, cache = draw.randint(1, sizes["T"]), Placed(backend, rs.convert(logical, "THD", dst))
        ids, slots = rng.integers(0, sizes["T"], count), np.int64(_slots(draw, count, sizes["T"]))
        index, out_index = {"T": backend.put(ids)}, {"T": backend.put(slots)}
        gathered = rs.convert(x, src, dst, index=index, sizes=sizes)
        oracle.assert_same(backend.get(gathered), rs.convert(logical[ids], "THD", dst))
        rs.convert(x, src, dst, index=index, out=cache.array, out_index=out_index, sizes=sizes)
        oracle.assert_same(
            cache.read(), rs.convert(scattered(logical[ids], logical, "THD", {"T": slots}), "THD", dst)
        )
