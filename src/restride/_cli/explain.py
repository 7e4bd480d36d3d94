"""`restride explain`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from restride._cli import options
from restride._cli.parsing import read_numbers

_TOLD_IN_FULL = ("from ", "to ", "sizes ")


def explain(
    src: Annotated[str, Argument(metavar="SRC", help="The source's layout or preset.")],
    dst: Annotated[str, Argument(metavar="DST", help="The result's layout or preset.")],
    sizes: options.Sizes = None,
    src_dtype: options.SourceDType = None,
    dtype: options.DType = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rounding: options.RoundingMode = options.RoundingName.nearest,
    saturate: options.Saturate = False,
    device: options.Device = "cpu",
    show_source: Annotated[bool, Option("--source", help="Print the kernel's source as well.")] = False,
) -> None:
    """Give a conversion's shapes, padding, offsets and schedule.

    The source is float32 unless its format or --from-dtype says otherwise.

    \b
      restride explain NCHW mnn.NC4HW4 --size 1x3x224x224 --dtype float16
    """
    from restride._cli.output import say
    from restride._cli.planning import compile_for, source_format
    from restride._cli.pointers import read_format
    from restride._describe.placement import spell_sizes
    from restride._format.formats import Format
    from restride._inspect.facts import facts
    from restride._plan import Options

    source, result = source_format(src, src_dtype), read_format(dst)
    values = Options(
        dtype, None, read_numbers("--mean", mean), read_numbers("--std", std), rounding.value, saturate
    )
    planned = compile_for(source, result, sizes, device, values)
    conversion = planned.conversion
    say(f"{'sizes':<10}{spell_sizes(conversion.sizes)}")
    for heading, fmt in (("from", source), ("to", Format(result, conversion.dst.element))):
        say(f"{heading:<10}{fmt}", style="bold")
        for name, fact in facts(fmt, conversion.sizes).items():
            say(f"  {name:<8}{fact}")
    for line in planned.explain().splitlines():
        if not line.startswith(_TOLD_IN_FULL):
            say(line)
    if show_source:
        print(f"\n{planned.source}")
