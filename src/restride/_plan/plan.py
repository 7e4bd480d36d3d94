"""`Plan`: a compiled conversion, and what happens on each call of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.lazy import lazy
from restride._codegen.lower.surfaces import Image
from restride._describe.conversion import Conversion
from restride._describe.placement import ArraySpec, spell_sizes
from restride._format.formats import format_of
from restride._plan.overlap import check_apart
from restride._plan.routes import Route
from restride._plan.routes.ordering import join, queue_for
from restride._plan.shortcuts import Shortcut, no_shortcut, shortcut_for
from restride._runtime.arrays import Device, Library, View, library_of
from restride._runtime.arrays.tracking import is_tracked
from restride._runtime.gpu import Gpu

if TYPE_CHECKING:
    from restride._interop.recipe import Recipe


class Expected(NamedTuple):
    """An array, as far as a plan depends on it."""

    spec: ArraySpec
    device: Device
    image: Image | None = None
    is_open_to_host: bool = True

    @classmethod
    def of(cls, view: View, device: Device) -> Expected:
        library = view.library
        return cls(library.spec(view), device, library.image(view), library.is_open_to_host(view))

    def check(self, name: str, view: View) -> None:
        given = Expected.of(view, view.library.device(view, self.device))
        if given._essentials() != self._essentials():
            error = ArgumentError if given.spec.dtype == self.spec.dtype else ArgumentTypeError
            raise error(
                f"this plan takes {name} as {self}, not as {given}; make another plan, or call convert"
            )

    def _essentials(self) -> tuple[object, ...]:
        shape, strides, *elements = self.spec
        moving = [
            stride for extent, stride in zip(shape, strides, strict=True) if extent > 1 and 0 not in shape
        ]
        return shape, moving, elements, *self[1:]

    def __str__(self) -> str:
        spec = self.spec
        kind = "an image" if self.image else "an array" if self.is_open_to_host else "a device-only array"
        return f"{kind} of {spec.dtype} with shape {spec.shape} and strides {spec.strides} on {self.device or 'cpu'}"


class Variant(NamedTuple):
    """The conversion into one kind of destination."""

    conversion: Conversion
    route: Route
    results: Library
    image: Image | None = None


class Plan:
    """A conversion that is compiled and ready: call it with arrays like those that it was planned for.

    `restride.plan` makes these. A plan may be called from many threads at once, and pickled.
    """

    _recipe: Recipe
    """Only plans that reach the caller have one."""

    def __init__(
        self,
        *,
        x: Expected,
        library: Library,
        out: Expected | None,
        target_device: Device,
        into_out: Variant | None,
        with_new_result: Callable[[], Variant],
        device_operands: Sequence[View],
        stream: object,
        is_reusable: bool,
    ) -> None:
        self._is_reusable = is_reusable
        """Whether `convert` may keep it. The caller's arrays of scales may change, and should be free to go."""
        self._x, self._library, self._target_device = x, library, target_device
        self._with_new_result, self._device_operands = with_new_result, device_operands
        self._gpu = x.device or target_device
        self._into_out = into_out or self._into_new
        self._out = out or self._expected_result()
        self._stream = stream
        self._known_x: set[Hashable] = set()
        self._known_out: set[Hashable] = set()
        self._shortcuts: list[Shortcut | None] = [None, None]
        """With `out`, and without."""

    @lazy
    def _into_new(self) -> Variant:
        return self._with_new_result()

    def _expected_result(self) -> Expected:
        spec, image = self._into_new.conversion.result, self._into_new.image
        return Expected(image.spec if image else spec, self._target_device, image, is_open_to_host=not image)

    def __call__(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Convert `x`, into `out` or else into a new array, on `stream` or else the one that was planned."""
        if stream is None:
            stream = self._stream
        if type(x) is not np.ndarray and is_tracked(x):
            return self._recipe.call_tracked(self, x, out, stream)
        if stream is None and (result := (self._shortcuts[out is None] or no_shortcut)(x, out)) is not None:
            return result
        source = self._view(x, stream)
        target = None if out is None else view_of_out(out, stream)
        if target and target.signature not in self._known_out:
            self._out.check("out", target)
            self._known_out.add(target.signature)
        result = self._run(source, target, out, stream)
        if source.array is x and not self._device_operands:
            self._shortcut(source, target)
        return result

    def _shortcut(self, source: View, target: View | None) -> Shortcut:
        """Made for the first arrays that pass the checks."""
        shortcut = self._shortcuts[target is None]
        if shortcut is None:
            conversion, route, *_ = self._into_out if target else self._into_new
            shortcut = self._shortcuts[target is None] = shortcut_for(conversion, route, source, target)
        return shortcut

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe.reduce(self)

    def _view(self, x: Any, stream: Any) -> View:
        library = library_of(x)
        if library is not self._library:
            raise ArgumentTypeError(
                f"this plan was made for another library's arrays than {type(x).__name__}"
            )
        source = library.view(x, stream)
        if source.signature not in self._known_x:
            self._x.check("x", source)
            source.library.check_readable(source.array)
            self._known_x.add(source.signature)
        return source

    def _run(self, source: View, target: View | None, out: Any, stream: Any) -> Any:
        conversion, route, results, _ = self._into_out if target else self._into_new
        # Also between the host and a device, which can share memory.
        if target:
            check_apart(source, conversion.work.source.in_bytes, target, conversion.work.target.in_bytes)
        if self._gpu:
            target = self._run_on_gpu(self._gpu, source, target, stream)
        elif stream is not None:
            raise ArgumentError(
                "stream was given, but this conversion is all on the CPU; leave it out, or give a device"
            )
        else:
            target = target or results.empty(conversion.result, None, zeroed=conversion.has_gaps)
            route(None, source, target)
        if out is None:
            return results.finished(target)
        target.library.written(out)
        return out

    def _run_on_gpu(self, gpu: Gpu, source: View, target: View | None, stream: Any) -> View:
        conversion, route, results, _ = self._into_out if target else self._into_new
        read = [source, *self._device_operands] if self._x.device else self._device_operands
        written = [target] if target and self._target_device else []
        with queue_for(gpu, stream, (*written, *read), results) as queue:
            join(queue, stream, written, read)
            target = target or results.empty(
                conversion.result, queue if self._target_device else None, zeroed=conversion.has_gaps
            )
            route(queue, source, target)
        return target

    @property
    def source(self) -> str:
        """The source text of the plan's kernels: LLVM IR, CUDA or OpenCL C."""
        return "\n".join(dict.fromkeys(launch.source for launch in self._into_out.route.launches))

    def explain(self) -> str:
        """What the plan does and how: formats, sizes, loops and schedule."""
        conversion, route, *_ = self._into_out
        sizes, work = conversion.sizes, conversion.work
        rows = {
            "from": f"{conversion.src}, {conversion.src.nbytes(sizes):,} bytes",
            "to": f"{conversion.dst}, {conversion.dst.nbytes(sizes):,} bytes, shape {conversion.result.shape}",
            "sizes": spell_sizes(sizes),
            "values": str(work.rule),
            "loops": str(work.nest),
            "route": route.summary,
            "schedule": "\n".join(dict.fromkeys(launch.schedule.summary for launch in route.launches)),
        }
        return "\n".join(
            f"{name:<10}" + text.replace("\n", "\n" + " " * 10) for name, text in rows.items() if text
        )

    def __repr__(self) -> str:
        conversion = self._into_out.conversion
        return f"<Plan {format_of(conversion.src)!r} to {format_of(conversion.dst)!r}: {self._into_out.route.summary}>"


def view_of_out(out: Any, stream: object) -> View:
    library = library_of(out)
    library.check_writable(out)
    view = library.view(out, stream)
    if view.library is not library:
        view.library.check_writable(view.array)
    return view
