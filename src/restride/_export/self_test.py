"""The program that checks an export where it runs. It holds seeds, and checksums of what the library makes of them."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from restride._base.dtypes import DType
from restride._codegen.render.c import byte_list
from restride._export.language import Language
from restride._export.pools import POOL_LENGTH, drawn
from restride._export.subject import SelfTestTrial, Subject
from restride._export.text import listed, snippet

_POISON = 0xA5


def self_test(language: Language) -> dict[str, str]:
    subject, name = language.subject, language.name
    trials = subject.trials(on_gpu=language.on_gpu)
    inputs, extents = trials[0].inputs, [each.name for each in subject.extents]
    arguments = [
        *(
            f"({language.pointer_type(each)})test_buffers[{[*inputs, 'dst'].index(each.name)}]"
            for each in subject.pointers
        ),
        *(f"test_extents[{index}]" for index in range(len(extents))),
    ]
    text = snippet(
        "test.c",
        name=name,
        inputs=len(inputs),
        extents=len(extents),
        extent_names="".join(f'"{each}", ' for each in extents),
        pool_length=POOL_LENGTH,
        pools="\n".join(
            f"static const unsigned char test_pool{index}[] = {byte_list(each.pool)};"
            for index, each in enumerate(inputs.values())
        ),
        pool_list=", ".join(f"test_pool{index}" for index in range(len(inputs))),
        element_bytes=", ".join(str(each.element_bytes) for each in inputs.values()),
        poison=_POISON,
        result_bytes=subject.result_dtype.size if _highest_number(subject.result_dtype) else 1,
        highest=f"{_highest_number(subject.result_dtype) or 0xFF:#x}ull",
        trials="\n".join(_row(subject, trial) for trial in trials),
        harness=language.test_harness(arguments),
    )
    return {f"{name}_test{language.suffix}": f"{language.notice()}\n\n{text}\n"}


def _row(subject: Subject, trial: SelfTestTrial) -> str:
    arrays = {name: drawn(each.pool, each.element_bytes, each.nbytes) for name, each in trial.inputs.items()}
    out = np.full(trial.result_bytes, _POISON, np.uint8)
    subject.run(trial.extents, arrays, out)
    extents = [*(trial.extents[each.name] for each in subject.extents), 0]
    nbytes = [*(each.nbytes for each in trial.inputs.values()), out.size]
    lists = ("{" + ", ".join(map(str, each)) + "}" for each in (extents, nbytes))
    return listed("  {", [*lists, f"{_checksum(out, subject.result_dtype):#x}u"], "},")


def _highest_number(dtype: DType) -> int:
    """The bits above which a float's magnitude is a NaN. 0 for other types, and for those with a single NaN."""
    if dtype.kind != "float" or not dtype.has_negative_zero:
        return 0
    codes = np.array([np.inf if dtype.has_infinity else dtype.highest], dtype.to_numpy())
    return int(codes.view(f"u{dtype.size}")[0])


def _checksum(result: Any, dtype: DType) -> int:
    """Processors differ in the signs and payloads of the NaNs that they make, so all NaNs count as one."""
    if highest := _highest_number(dtype):
        codes = result.view(f"u{dtype.size}")
        ones = np.iinfo(codes.dtype).max
        codes[codes & codes.dtype.type(ones >> 1) > highest] = ones
    return zlib.crc32(result)
