"""Routes that are one kernel and no copy."""

from __future__ import annotations

from restride._codegen.lower.surfaces import Surfaces
from restride._describe.work import Work
from restride._plan.routes.route import End, OperandValues, Route, location, on_host
from restride._runtime.arrays import View
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import Gpu, Queue
from restride._runtime.gpu import prepare as prepare_on_gpu
from restride._runtime.opencl.device import OpenClQueue


class OnCpu(Route):
    def __init__(self, work: Work, operands: OperandValues, target: End) -> None:
        self.launch = cpu.prepare(work, on_host(operands), dst_is_aligned=target.misalignment == 0)
        self.launches = [self.launch]
        self.summary = "one pass on the CPU"

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        self.launch(source.address, target.address)


class OnGpu(Route):
    def __init__(self, gpu: Gpu, work: Work, operands: OperandValues, source: End, target: End) -> None:
        self.launch = prepare_on_gpu(gpu, work, Surfaces(source.image, target.image), operands)
        self.launch.prepare(source.misalignment, target.misalignment)
        self.launches = [self.launch]
        self.summary = f"one pass on {gpu}"

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        assert queue is not None
        self.launch(queue, location(source), location(target))


class Mapped(OnCpu):
    """For a device that shares the host's memory, where mapping its array costs nothing."""

    def __init__(self, work: Work, operands: OperandValues, target: End) -> None:
        super().__init__(work, operands, target)
        self._writes_device = target.device is not None
        self._span = (work.target if self._writes_device else work.source).in_bytes.span
        self.summary = "one pass on the CPU, with the device's memory mapped"

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        assert isinstance(queue, OpenClQueue)
        if not self._span:
            self.launch(0, target.address)
            return
        start = location(target if self._writes_device else source) + self._span.start
        with queue.mapped(start, len(self._span), writes=self._writes_device) as mapped:
            first = mapped - self._span.start
            self.launch(*((source.address, first) if self._writes_device else (first, target.address)))
