"""What a plan was made from. Machine code cannot be pickled, so a plan is pickled as this and made again."""

from __future__ import annotations

from typing import Any, NamedTuple

from restride._base.errors import ArgumentTypeError
from restride._codegen.lower.surfaces import Image
from restride._describe.placement import ArraySpec
from restride._format.formats import Format
from restride._interop.arguments import Options
from restride._plan.plan import Expected, Plan
from restride._plan.planning import make_plan
from restride._runtime.arrays import Device, Library, View
from restride._runtime.devices import read_device


class Recipe(NamedTuple):
    src: Format
    dst: Format
    options: Options
    has_out: bool

    def call_tracked(self, plan: Plan, x: Any, out: Any, stream: Any) -> Any:
        from restride._interop import pytorch

        return pytorch.call_plan(plan, x, self.src, self.dst, self.options, out=out, stream=stream)

    def reduce(self, plan: Plan) -> tuple[Any, ...]:
        if plan._stream is not None:
            raise _unpicklable("a stream or queue of its own", "give that to each call instead")
        if plan._device_operands:
            raise _unpicklable("a mean, a std or scales on a device", "pass them from the host")
        x, out = (_Described(_name(each.device), each._replace(device=None)) for each in (plan._x, plan._out))
        return _make_again, (self, plan._library, x, out)


class _Described(NamedTuple):
    """An array that a plan takes, with its device by name."""

    device: str
    expected: Expected


class _Descriptions(Library):
    """Lets planning go ahead with no arrays."""

    def view(self, array: _Described, stream: object) -> View:
        return View(array, self, None, 0)

    def spec(self, view: View) -> ArraySpec:
        return self._expected(view).spec

    def device(self, view: View, near: Device) -> Device:
        return read_device(view.array.device).open()

    def image(self, view: View) -> Image | None:
        return self._expected(view).image

    def is_open_to_host(self, view: View) -> bool:
        return self._expected(view).is_open_to_host

    def _expected(self, view: View) -> Expected:
        described: _Described = view.array
        return described.expected


def _make_again(recipe: Recipe, library: Library, x: _Described, out: _Described) -> Plan:
    source, target = (_Descriptions().view(each, None) for each in (x, out))
    plan = make_plan(
        source, target if recipe.has_out else None, recipe.src, recipe.dst,
        device=out.device, library=library, **recipe.options,
    )  # fmt: skip
    plan._recipe = recipe
    return plan


def _name(device: Device) -> str:
    name = str(device or "cpu")
    if read_device(name).open() != device:
        raise _unpicklable("arrays in an OpenCL context of the caller's", 'plan with device="opencl"')
    return name


def _unpicklable(what: str, remedy: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"this plan cannot be pickled, as it has {what}; {remedy}")
