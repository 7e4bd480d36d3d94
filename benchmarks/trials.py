"""Timing many schedules of many cases on one pair of buffers. Nothing is checked, so these are no results to report."""

from functools import partial

from benchmarks.cases import numpy_dtype
from restride._base.dtypes import as_dtype
from restride._codegen.lower import WORD_BYTES, Surfaces
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._plan import Options, read_call
from restride._runtime.arrays import ArrayType
from restride._runtime.cpu import device as cpu
from restride._runtime.loading import launch_of, load, pointer_names
from restride._runtime.tuning.benches import DeviceMemory, HostMemory, host_seconds, random_bytes

_BUFFER_BYTES = 640 << 20
_NUMPY_MISALIGNMENT = 16


def _slice_of(shape, whole_shape, margins, dtype):
    """Its spec, and its offset in the whole."""
    whole = ArraySpec.dense(whole_shape, as_dtype(numpy_dtype(dtype)))
    offset = sum(before * stride for (before, _), stride in zip(margins, whole.strides, strict=False))
    return whole._replace(shape=tuple(shape)), offset


class Pass:
    """A case as the engine describes it, with no arrays."""

    def __init__(self, case, *, is_on_gpu):
        x, src_offset = _slice_of(case.src_shape, case.whole_shape, case.margins, case.src_dtype)
        out, dst_offset = _slice_of(case.dst_shape, case.whole_out_shape, case.out_margins, case.dst_dtype)
        task, operands, sizes = read_call(
            case.src, case.dst, Options(**case.options), None, has_out=True, is_tensor=True
        )
        job = task.describe({SRC: ArrayType(x), DST: ArrayType(out), **operands.types()}, sizes)
        self.work, self.values = job.passes[0].work, operands.values_for(job.about)
        if is_on_gpu:
            self.surfaces = Surfaces(misalignments=(src_offset % WORD_BYTES, dst_offset % WORD_BYTES))
            self.offsets = {SRC: src_offset & -WORD_BYTES, DST: dst_offset & -WORD_BYTES}
        else:
            lead = _NUMPY_MISALIGNMENT * case.numpy_out
            self.offsets = {SRC: src_offset + _NUMPY_MISALIGNMENT, DST: dst_offset + lead}
            self.surfaces = Surfaces(
                dst_alignment=1 if self.offsets[DST] % 16 else 64, dst_offset=self.offsets[DST] % 64
            )


class Trials:
    def __init__(self, queue=None):
        """With no queue, on the CPU."""
        self._queue, self._device = queue, queue and queue.device
        memory = partial(DeviceMemory, queue, image=None) if queue else HostMemory
        self.memories = {name: memory(random_bytes(_BUFFER_BYTES)) for name in (SRC, DST)}

    def load(self, pass_, knobs):
        return load(self._device, pass_.work, pass_.surfaces, knobs)

    def clock(self, pass_, loaded):
        starts = {name: each.start for name, each in self.memories.items()}
        pointers = [(name, pass_.offsets.get(name, 0)) for name, _ in pointer_names(loaded)]
        run = partial(
            self._queue.launch if self._queue else cpu.run, launch_of(loaded, pointers), starts, pass_.values
        )
        return partial(self._queue.seconds if self._queue else host_seconds, run)
