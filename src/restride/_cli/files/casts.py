"""Casting a file's floats and changing nothing else."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._base.dtypes import DType
from restride._cli.files.boxes import with_layout
from restride._cli.files.request import is_current
from restride._cli.files.selection import excluding, matching
from restride._cli.files.tensors import FileTensor, FormatRecord, Header
from restride._cli.files.transfer import Change
from restride._format.formats import Format, storage_of
from restride._plan import Options


class Cast(NamedTuple):
    dtype: DType
    patterns: Sequence[str] = ()
    excluded: Sequence[str] = ()
    options: Options = Options()
    device: str = "cpu"
    may_round: bool = False

    def floats_among(self, tensors: Sequence[FileTensor]) -> list[FileTensor]:
        kept = {tensor.name for tensor in excluding(tensors, self.excluded)}
        return [
            each for each in matching(tensors, self.patterns) if each.name in kept and _holds_floats(each)
        ]

    def of(self, tensor: FileTensor) -> tuple[Header, Change]:
        if tensor.record and is_current(tensor):
            # Its padding and its gaps are those of the new dtype.
            src, sizes = tensor.record
            dst = with_layout(src, src.layout, dtype=self.dtype)
            result = Header.of(tensor.name, FormatRecord(dst, sizes))
        else:
            src, dst, sizes = (
                Format("N", tensor.dtype),
                Format("N", self.dtype),
                {"N": math.prod(tensor.shape)},
            )
            result = Header(tensor.name, self.dtype, tensor.shape)
        return result, Change(src, dst, sizes, self.options, self.device)


def _holds_floats(tensor: FileTensor) -> bool:
    """Floats that have a scale are codes."""
    if tensor.record and is_current(tensor):
        return storage_of(tensor.record.format).element.kind == "float" and not tensor.record.format.quant
    return tensor.dtype.kind == "float"
