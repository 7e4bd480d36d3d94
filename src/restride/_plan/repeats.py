"""The quick way through a whole job that has run before on such CUDA tensors of PyTorch's.

A layer's kernels take some 30 microseconds on a large GPU, and the usual way would take longer than that to start them.
A decoding step's takes 3. Whatever is unusual, an alarm too, gives None, and the call then takes the usual way.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._base.arithmetic import ceil_div
from restride._base.recent import Recent
from restride._codegen.lower import WORD_BYTES
from restride._describe.job import ALARM, BAD_ID
from restride._plan.direct import Direct
from restride._plan.operands import host_bytes
from restride._plan.program import Program
from restride._runtime import tuned
from restride._runtime.arrays import View
from restride._runtime.arrays.tracking import is_watched
from restride._runtime.cuda.device import Cuda, CudaQueue
from restride._runtime.gpu import Alarm
from restride._runtime.launch import Values

_SMALL_BYTES = 1 << 10
"""Such an array on the host, which may hold a shape or settings, is known by its contents."""
_LOWEST_ADDRESS = 1 << 40
"""A tensor without memory gives its offset for an address."""
_TEMPORARIES, _TEMPORARY_ALIGNMENT = "temporaries", 256

_repeats: Recent[Hashable, _Repeat | None] = Recent(1024)


class RepeatableCall:
    """One call's arrays, and all that its job depends on. It is made before anything is known of them."""

    __slots__ = ("_addresses", "_arrays", "_key")

    def __init__(self, options: Hashable, arrays: Any) -> None:
        self._arrays = arrays
        self._addresses: dict[str, int] = {}
        torch = sys.modules.get("torch")
        try:
            self._key = torch and type(arrays) is dict and self._key_of(torch, options, arrays)
        except (RuntimeError, TypeError, AttributeError):
            self._key = None

    @classmethod
    def of_step(cls, options: Hashable, arrays: Mapping[str, Any]) -> RepeatableCall | None:
        """For one that writes some arrays, or has ids. All must be on the GPU and need no gradient, or be None."""
        given = {name: each for name, each in arrays.items() if each is not None}
        for each in given.values():
            if not getattr(each, "is_cuda", False) or each.requires_grad or each.is_conj():
                return None
        return cls(options, given)

    def _key_of(self, torch: Any, options: Hashable, arrays: dict[str, Any]) -> Hashable:
        key: list[object] = [options, tuned.generation]
        for name, array in arrays.items():
            is_tensor = type(array) is torch.Tensor or type(array) is torch.nn.Parameter
            if is_tensor and array.is_cuda:
                self._addresses[name] = address = array.data_ptr()
                if address < _LOWEST_ADDRESS or array.is_neg():
                    return None
                key += (
                    name,
                    array.shape,
                    array.stride(),
                    array.dtype,
                    array.get_device(),
                    address % WORD_BYTES,
                )
            elif (
                (is_tensor or type(array) is np.ndarray)
                and array.nbytes <= _SMALL_BYTES
                and not is_watched(torch)
            ):
                key += name, array.shape, array.dtype, (array.numpy() if is_tensor else array).tobytes()
            else:
                return None
        return tuple(key) if self._addresses and not is_watched(torch) else None

    def repeated(self) -> dict[str, Any] | None:
        """The results, if such a call has been noted twice."""
        try:
            repeat = _repeats.get(self._key) if self._key else None
        except TypeError:
            repeat = self._key = None
        return repeat(self._addresses, self._arrays) if repeat else None

    def note(
        self,
        program: Program,
        views: Mapping[str, View],
        values: Sequence[Values],
        results: Mapping[str, str],
        constants: Mapping[str, Any] = {},
    ) -> None:
        """It went well with this program, whose values never change.

        `results` has the keys of the new arrays to return, and `constants` what else to return with them.
        """
        if not self._key or _repeats.get(self._key):
            return
        setting = program.setting
        is_plain = (
            type(program.route) is Direct
            and not any(each.is_zeroed for each in program.allocations)
            and setting.results_library is views[setting.task.arrays[0]].library
        )
        if is_plain and isinstance(setting.gpu, Cuda):
            _repeats.keep(
                self._key,
                _Repeat(program, views, values, results, constants) if self._key in _repeats else None,
            )


class _Step(NamedTuple):
    new: Sequence[tuple[str, Sequence[Any], Any]]
    """The arrays that it is the first to need, with their shapes and dtypes."""
    function: Any
    groups: int
    pointers: Sequence[tuple[str, int]]
    blocks: tuple[bytes, bytes]
    is_last_alarmed: bool


class _Repeat:
    def __init__(
        self,
        program: Program,
        views: Mapping[str, View],
        values: Sequence[Values],
        results: Mapping[str, str],
        constants: Mapping[str, Any],
    ) -> None:
        setting, route, torch = program.setting, program.route, sys.modules["torch"]
        assert isinstance(setting.gpu, Cuda)
        assert isinstance(route, Direct)
        self._gpu, self._library, self._results = setting.gpu, setting.results_library, results
        self._torch, self._place, self._is_alarmed = (
            torch,
            torch.device("cuda", setting.gpu.index),
            route.alarmed,
        )
        self._kept = {
            **setting.constants,
            **{name: setting.gpu.store(host_bytes(views[name])) for name in setting.uploads},
        }
        if setting.reports_ids:
            self._kept[BAD_ID] = CudaQueue(setting.gpu, None).watch_ids()
        self._addresses = {name: each.address for name, each in self._kept.items()}
        self._written, self._constants = setting.task.written, dict(constants)
        footprints = zip((setting.task.arrays[0], *self._written), program.footprints, strict=False)
        self._overlaps = [
            (first, second, one.overlapping(other))
            for (first, one), (second, other) in itertools.combinations(footprints, 2)
        ]

        # All temporaries are one array, as each would cost as much as a launch.
        unmade, starts, size = {}, {}, 0
        for name, spec, *_ in program.allocations:
            if name in results:
                unmade[name] = spec.shape or [()], getattr(torch, spec.dtype.name)
            else:
                starts[name], size = (
                    size,
                    size + ceil_div(spec.nbytes, _TEMPORARY_ALIGNMENT) * _TEMPORARY_ALIGNMENT,
                )
        unmade[_TEMPORARIES] = (size,), torch.uint8

        self._steps = []
        for number, (loaded, groups, block, memories, index) in enumerate(route.launches, 1):
            pointers = [
                (_TEMPORARIES, starts[name] + at) if name in starts else (name, at) for name, at in memories
            ]
            new = [(name, *unmade.pop(name)) for name, _ in pointers if name in unmade]
            blocks = block, loaded.binary.kernel.values.pack(values[index])
            self._steps.append(
                _Step(new, loaded.binary.function, groups, pointers, blocks, number == route.alarmed)
            )

    def __call__(self, addresses: dict[str, int], arrays: Mapping[str, Any]) -> dict[str, Any] | None:
        if not self._gpu.is_in_this_process:
            return None
        if self._gpu.id_watch:
            self._gpu.id_watch.check()
        for first, second, overlapping in self._overlaps:
            if addresses[second] - addresses[first] in overlapping:
                return None
        for name in self._written:
            self._library.written(arrays[name])
        stream = self._library.stream(None, self._gpu)
        addresses |= self._addresses
        if not self._is_alarmed:
            return self._launch(stream, addresses, None)
        alarm = CudaQueue(self._gpu, stream).alarm()
        addresses[ALARM] = alarm.location.address
        results = self._launch(stream, addresses, alarm)
        return None if alarm.is_set() else results

    def _launch(
        self, stream: object, addresses: dict[str, int], alarm: Alarm | None
    ) -> dict[str, Any] | None:
        made = {}
        for new, function, groups, pointers, blocks, is_last_alarmed in self._steps:
            for name, shape, dtype in new:
                try:
                    made[name] = array = self._torch.empty(*shape, dtype=dtype, device=self._place)
                except self._torch.cuda.OutOfMemoryError:
                    # No kernel may be left to set the alarm when it is another call's.
                    self._torch.cuda.current_stream(self._place).synchronize()
                    return None
                addresses[name] = array.data_ptr()
            # The device's context is not entered, so the first launch fails if the thread is in another.
            if function(
                stream, groups, [*[addresses[name] + at for name, at in pointers], *blocks], self._kept
            )[0]:
                return None
            if alarm and is_last_alarmed:
                alarm.mark()
        return {key: made[name] for name, key in self._results.items()} | self._constants
