"""Quantising within a CPU's tiles, which spares codes that are transposed a pass through memory."""

from __future__ import annotations

from dataclasses import replace

from restride._base.dtypes import UINT8
from restride._codegen.lower.records import AHEAD, Encode
from restride._describe.nest import DST, SRC
from restride._describe.placement import AxisPlacement, Digit, Placement, own_placement
from restride._describe.rule import Grouping, Rule
from restride._describe.work import Work
from restride._weights.passes import Laid, Memories, Part, Passes, storage
from restride._weights.schemes.declaration import INT32, Layer, Scheme

_GROUPS = (32, 64, 128)


def suits_tiles(layer: Layer, scheme: Scheme) -> bool:
    weights = layer.experts * layer.n * layer.k
    return scheme.codes.layout.startswith("KN") and layer.group in _GROUPS and weights < 1 << 31


def quantise_in_tiles(
    passes: Passes, encode: Encode, bound: Memories, layer: Layer, scheme: Scheme, result: Part
) -> None:
    """Codes move on in the widest pieces that the scheme keeps together.

    So gptq, whose int32 hold 8 inputs each, is a transpose of int32. In awq each code moves alone, from a byte.
    """
    n, group, groups = layer.n, layer.group, layer.groups
    stored, [codes] = Laid.of(result, scheme.codes, layer, scheme).storage, encode.dst.codes
    if stored.layout.pieces[-1].axis == "K":
        rule, count, stored = Rule(INT32, INT32), group * codes.dtype.bits // 32, storage("EKN", INT32)
    else:
        rule = Rule(codes.dtype, codes.dtype, src_packing=stored.packing, dst_packing=stored.packing)
        count, codes = group, codes._replace(dtype=UINT8)
    encode = encode._replace(dst=encode.dst._replace(slots=(codes, *encode.dst.shared)))
    loader = Grouping(encode, group, count * rule.src.size)
    sizes = {"E": layer.experts, "N": n, "K": groups * count}
    target = own_placement(stored, sizes)

    def by_group(within: int, between: int) -> Placement:
        axes = {
            "E": AxisPlacement((Digit(1, layer.experts, n * groups * between),)),
            "N": AxisPlacement((Digit(1, n, groups * between),)),
            "K": AxisPlacement((Digit(1, count, within), Digit(count, groups, between))),
        }
        return replace(target, axes=axes)

    # A track that only groups move keeps their loop apart from those within a group.
    inputs = {SRC: by_group(rule.src.size, loader.patch_bytes), "group": by_group(0, 1)}
    row_bytes = layer.k * encode.src.dtype.size
    work = Work(
        sizes, replace(rule, loader=loader), target, inputs, loader_traffic=layer.experts * n * row_bytes
    )
    # A tile of a transpose goes on in the next row.
    passes.add(work, {**bound.parts, SRC: None, DST: result}, {AHEAD: row_bytes})
