"""`restride tune`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from restride._base.errors import FileError
from restride._cli import options
from restride._cli.parsing import read_numbers
from restride._cli.text import quoted_path


class Level(StrEnum):
    fast = "fast"
    normal = "normal"
    wide = "wide"
    heavy = "heavy"


def tune(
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
    level: Annotated[
        Level,
        Option("--level", case_sensitive=False, help="How hard to search: up to 2, 6, 20 or 90 seconds."),
    ] = Level.normal,
    quiet: options.Quiet = False,
) -> None:
    """Search for a conversion's fastest schedule, and store it for every later call.

    The source is float32 unless its format or --from-dtype says otherwise.

    \b
      restride tune NCHW NHWC --size 32x64x56x56 --dtype float16 --device cuda
    """
    from restride._cli.output import progress_bar, say, spell_changes, spell_seconds
    from restride._cli.planning import compile_for, source_format
    from restride._cli.pointers import read_format
    from restride._plan import Options
    from restride._runtime import disk, tuned
    from restride._runtime.tuning.conversions import stored_result
    from restride._runtime.tuning.search import reporting

    with (
        progress_bar(is_wanted=not quiet, counts_bytes=False) as progress,
        reporting(lambda done, total: progress("candidates", done, total)) as winners,
    ):
        numbers = read_numbers("--mean", mean), read_numbers("--std", std)
        values = Options(dtype, None, *numbers, rounding.value, saturate, level.value)
        planned = compile_for(source_format(src, src_dtype), read_format(dst), sizes, device, values)
    launches = planned.program.setting.loaded
    result = stored_result(launches[0]) if launches else None
    if result and not tuned.is_on_disk(result):
        raise FileError(
            f"cannot store the result in {quoted_path(disk.folder())}; set RESTRIDE_CACHE_DIR to a writable folder"
        )
    if quiet:
        return
    if result is None:
        say("Nothing to tune: this conversion runs no kernel.")
        return
    took = spell_seconds(result.seconds)
    if not winners:
        say(f"Already tuned at level {result.level}: {spell_changes(result.options)} takes {took}.")
    elif result.options:
        before = winners[0].default_seconds
        say(
            f"{spell_changes(result.options)} wins: {took} against the default's {spell_seconds(before)}, "
            f"{1 - result.seconds / before:.0%} less time."
        )
    else:
        say(f"The default wins at {took}: nothing beat it by more than the noise.")
    say(f"{'device':<10}{result.device}")
    say(f"{'schedule':<10}{launches[0].schedule.summary}")
