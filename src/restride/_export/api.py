"""`export`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from restride._base.errors import ArgumentError
from restride._export.cpu import Cpu
from restride._export.tensors import Tensors
from restride._format.formats import Format, as_format
from restride._plan import Options


def export(
    folder,
    src,
    dst,
    *,
    name,
    dtype=None,
    sizes=None,
    mean=None,
    std=None,
    rounding="nearest",
    saturate=False,
    target="c",
    test=False,
):
    subject = Tensors(as_format(src), as_format(dst), Options(dtype, sizes, mean, std, rounding, saturate))
    Path(folder).mkdir(exist_ok=True)
    for each, text in Cpu(subject, name, has_test=test).files().items():
        Path(folder, each).write_text(text)
    return [Path(folder, name + ".h"), Path(folder, name + ".c")]
