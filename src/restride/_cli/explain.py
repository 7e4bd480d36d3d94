"""`restride explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from restride._cli import options
from restride._cli.parsing import read_numbers, read_sizes
from restride._errors import ArgumentError

if TYPE_CHECKING:
    from restride._formats import Format

_TOLD_IN_FULL = ("from ", "to ", "sizes ")


def explain(
    src: Annotated[str, Argument(metavar="SRC", help="The source's layout or preset.")],
    dst: Annotated[str, Argument(metavar="DST", help="The result's layout or preset.")],
    sizes: options.Sizes = None,
    src_dtype: options.SourceDType = None,
    dtype: options.DType = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rounding: options.RoundingMode = options.Rounding.nearest,
    saturate: options.Saturate = False,
    device: options.Device = "cpu",
    show_source: Annotated[bool, Option("--source", help="Print the kernel's source as well.")] = False,
) -> None:
    """Give a conversion's shapes, padding, offsets and schedule.

    The source is float32 unless its format or --from-dtype says otherwise.

    \b
      restride explain NCHW mnn.NC4HW4 --size 1x3x224x224 --dtype float16
    """
    from restride._api import plan
    from restride._cli.output import say
    from restride._formats import Format
    from restride._placement import spell_sizes
    from restride._seeing.facts import facts

    source, result = Format(src), Format(dst)
    source = Format(source, src_dtype or source.dtype or "float32")
    extents = _complete(read_sizes(sizes, source), source, result)
    planned = plan(
        _source_on(device, source.nbytes(extents)), source, result, dtype=dtype, sizes=extents,
        mean=read_numbers("--mean", mean), std=read_numbers("--std", std),
        rounding=rounding.value, saturate=saturate,
    )  # fmt: skip

    conversion = planned._into_out.conversion
    say(f"{'sizes':<10}{spell_sizes(conversion.sizes)}")
    for heading, fmt in (("from", source), ("to", Format(result, conversion.dst.dtype))):
        say(f"{heading:<10}{fmt}", style="bold")
        for name, fact in facts(fmt, conversion.sizes).items():
            say(f"  {name:<8}{fact}")
    for line in planned.explain().splitlines():
        if not line.startswith(_TOLD_IN_FULL):
            say(line)
    if show_source:
        print(f"\n{planned.source}")


def _complete(sizes: dict[str, int], source: Format, result: Format) -> dict[str, int]:
    """An axis that only one side has can only have extent 1."""
    if missing := [axis for axis in source.axes if axis in result.axes and axis not in sizes]:
        raise ArgumentError(f"give each axis an extent: --size {','.join(f'{axis}=...' for axis in missing)}")
    return dict.fromkeys(source.axes, 1) | sizes


def _source_on(device: str, nbytes: int) -> Any:
    import numpy as np

    from restride._api import permute
    from restride._files.request import stand_in
    from restride._runtime.devices import read_device

    on_host = stand_in(nbytes)
    if read_device(device).kind == "cpu":
        return on_host
    return permute(np.broadcast_to(np.uint8(0), on_host.shape), [0], device=device)
