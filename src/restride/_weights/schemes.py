"""How other engines store a quantised weight of N outputs by K inputs, with G groups along K."""

from __future__ import annotations

from dataclasses import dataclass

from restride._base.dtypes import DTYPES, FLOAT16, UINT8, DType
from restride._base.errors import ArgumentError
from restride._base.lazy import lazy
from restride._describe.placement import ArraySpec
from restride._format.formats import Format, storage_of
from restride._format.groups import Fit
from restride._format.storage import Storage

QWEIGHT, QZEROS, SCALES, G_IDX, BLOCKS = "qweight", "qzeros", "scales", "g_idx", "blocks"
INT32 = DTYPES["int32"]


def storage(layout: str, dtype: DType) -> Storage:
    return storage_of(Format(layout, dtype))


@dataclass(frozen=True, eq=False)
class Scheme:
    name: str
    codes: str
    """Their layout, in which {group} stands for the group size."""
    scales: str
    zero_points: str | None
    container: DType
    """What the tensors of codes and zero points are arrays of."""
    group: int
    """The default, and for GGUF the only one."""
    code_dtype: DType = DTYPES["uint4"]
    scale_dtype: DType | None = FLOAT16
    """That of the scales which `quantize` finds. None follows the weight."""
    zero_offset: int = 0
    """What is taken from a zero point before it is stored."""
    has_g_idx: bool = False
    pads_k: bool = False
    records: Fit | None = None
    """GGUF keeps each group in a record: a float16 scale, which is found in this way, and then the codes."""

    @lazy
    def keys(self) -> tuple[str, ...]:
        return (BLOCKS,) if self.records else (QWEIGHT, QZEROS, SCALES, G_IDX)

    @property
    def record_bytes(self) -> int:
        return FLOAT16.size + self.group // self.code_dtype.per_byte

    def codes_storage(self, group: int) -> Storage:
        return storage(self.codes.format(group=group), self.code_dtype)

    @property
    def zero_points_storage(self) -> Storage:
        assert self.zero_points
        return storage(self.zero_points, self.code_dtype)

    @property
    def zero_point_range(self) -> tuple[int, int]:
        """Those that it can hold."""
        if self.records:
            return self.records.zero_point, self.records.zero_point
        return self.zero_offset, self.zero_offset + self.code_dtype.highest

    def specs(self, n: int, k: int, group: int, groups: int, scale_dtype: DType) -> dict[str, ArraySpec]:
        """The tensors of one weight."""
        if self.records:
            return {BLOCKS: ArraySpec.dense((n, groups * self.record_bytes), UINT8)}
        sizes = {"N": n, "K": k, "G": groups}
        # The blocks of each layout fill one container, but for those that are a whole group.
        specs = {
            QWEIGHT: ArraySpec.dense(
                self.codes_storage(group).shape(sizes)[: 3 if self.pads_k else 2], self.container
            ),
            QZEROS: ArraySpec.dense(self.zero_points_storage.shape(sizes)[:2], self.container),
            SCALES: ArraySpec.dense([sizes[axis] for axis in self.scales], scale_dtype),
        }
        return specs | {G_IDX: ArraySpec.dense((k,), INT32)} if self.has_g_idx else specs


# fmt: off
_TABLE = (
    #      name           codes            scales zero points     in     group
    Scheme("gptq",        "KN8k",          "GN",  "GN8n",         INT32, 128, has_g_idx=True, zero_offset=1),
    Scheme("gptq_v2",     "KN8k",          "GN",  "GN8n",         INT32, 128, has_g_idx=True),
    Scheme("awq",         "KN 2n@1 4n@2",  "GN",  "GN 2n@1 4n@2", INT32, 128),
    Scheme("matmulnbits", "NK{group}k",    "NG",  "NG2g",         UINT8, 32, pads_k=True, scale_dtype=None),
    Scheme("q4_0",        "NK16k@1 2k@16", "NG",  None,           UINT8, 32, records=Fit.Q4_0),
    Scheme("q8_0",        "NK32k",         "NG",  None,           UINT8, 32, records=Fit.Q8_0,
           code_dtype=DTYPES["int8"]),
)
# fmt: on
SCHEMES = {scheme.name: scheme for scheme in _TABLE}


def find_scheme(name: object) -> Scheme:
    if scheme := SCHEMES.get(str(name).strip().lower()):
        return scheme
    raise ArgumentError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
