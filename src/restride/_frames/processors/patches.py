"""Pictures of unlike sizes as one list of patches, which is what Qwen2-VL takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from restride._base.lazy import lazy
from restride._describe.job import Job, NewArray, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._frames.processors.config import Patches
from restride._plan import ConvertTask, Options, Task, Types, find_program, read_call, run
from restride._runtime.arrays import library_of


@dataclass(frozen=True, eq=False)
class _PatchesTask(Task):
    tensor: ConvertTask
    """For one picture."""
    patches: Patches
    pictures: int

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*(f"picture {index}" for index in range(self.pictures)), *self.tensor.arrays[1:])

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        passes, rows, (side, _, repeats) = [], 0, self.patches
        for name in self.arrays[: self.pictures]:
            shape, strides, dtype, _ = types[name].spec
            video = ArraySpec((repeats, *shape), (0, *strides), dtype)
            job = self.tensor.describe({**types, SRC: types[name]._replace(spec=video)}, ())
            element = job.about.dst.array_dtype
            columns = shape[0] * repeats * side * side * job.about.dst.element.bits // element.bits
            passes.append(
                job.passes[0]._replace(
                    arrays={SRC: [Within(name)], DST: [Within(DST, rows * columns * element.size)]}
                )
            )
            rows += shape[1] // side * (shape[2] // side)
        return job._replace(passes=passes, new={DST: NewArray(ArraySpec.dense((rows, columns), element))})


_patches_task = lru_cache(maxsize=64)(_PatchesTask)


def as_patches(pictures: Sequence[Any], patches: Patches, options: Options, stream: Any) -> Any:
    """The pictures are CHW arrays on one device."""
    side, merged, _ = patches
    tensor, operands, _ = read_call(
        "TCHW", f"HW{merged}h{merged}wCT{side}h{side}w", options, stream, has_out=False
    )
    task, library = _patches_task(tensor, patches, len(pictures)), library_of(pictures[0])
    views = [*(library.view(each, stream) for each in pictures), *operands.views.values()]
    program = find_program(task, views, (), library, None, stream)
    values = operands.values_for(program.setting.job.about)
    return run(program, dict(zip(task.arrays, views, strict=True)), [values], stream)[DST]
