"""The ways from a source to a destination: on one device, or across the bus."""

from __future__ import annotations

from restride._describe.work import Work
from restride._plan.routes.crossing import Download, Upload
from restride._plan.routes.direct import Mapped, OnCpu, OnGpu
from restride._plan.routes.route import End, OperandValues, Route

__all__ = ["End", "OperandValues", "Route", "choose_route"]


def choose_route(work: Work, operands: OperandValues, source: End, target: End) -> Route:
    gpu = source.device or target.device
    if not work.target.span:
        return Route()
    if gpu is None:
        return OnCpu(work, operands, target)
    if source.device and target.device:
        return OnGpu(gpu, work, operands, source, target)
    on_device = source if source.device else target
    if (
        gpu.shares_host_memory
        and on_device.is_open_to_host
        and all(isinstance(value, bytes) for value in operands.values())
    ):
        return Mapped(work, operands, target)
    return (Download if source.device else Upload)(gpu, work, operands, on_device)
