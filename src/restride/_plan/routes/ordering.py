"""Which stream a call's work goes on, and how it is ordered with other work on its arrays."""

from __future__ import annotations

from collections.abc import Sequence

from restride._runtime.arrays import Library, View
from restride._runtime.gpu import Gpu, Queue


def queue_for(gpu: Gpu, stream: object, arrays: Sequence[View], results: Library) -> Queue:
    """The caller's stream, else the first that the arrays' libraries would use, else the result's."""
    if stream is None:
        streams = (view.library.stream(view, gpu) for view in arrays)
        stream = next((each for each in streams if each is not None), None)
        if stream is None and results.has_arrays_on(gpu):
            stream = results.stream(None, gpu)
    return gpu.queue(stream)


def join(queue: Queue, stream: object, written: Sequence[View], read: Sequence[View]) -> None:
    for views, is_written in ((written, True), (read, False)):
        for view in views:
            view.library.join(view, queue, is_callers_stream=stream is not None, is_written=is_written)
