"""`restride repack`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from restride._cli import options


class SchemeName(StrEnum):
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    awq = "awq"


class Stored15(StrEnum):
    zero = "0"
    sixteen = "16"


def repack(
    source: Annotated[
        Path, Argument(metavar="MODEL_DIR", help="A folder with config.json and .safetensors shards.")
    ],
    target: Annotated[Path, Argument(metavar="OUT_DIR", help="The folder to write: a new or an empty one.")],
    dst: Annotated[SchemeName, Option("--to", case_sensitive=False, help="The scheme to write.")],
    stored_15: Annotated[
        Stored15 | None,
        Option(
            "--stored-15", help="The zero point that a stored 15 stands for in gptq, where loaders disagree."
        ),
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Repack a 4-bit checkpoint between gptq, gptq_v2 and awq, without loss.

    The source's scheme is read from its quantization_config. What the target cannot hold is refused before
    anything is written.

    \b
      restride repack llama-gptq llama-awq --to awq
    """
    from restride._cli.files.checkpoint import repack_checkpoint
    from restride._cli.output import counted, progress_bar, say

    with progress_bar(is_wanted=not quiet) as progress:
        outcome = repack_checkpoint(
            source, target, dst.value, None if stored_15 is None else int(stored_15), progress
        )
    if quiet:
        return
    say(
        f"Repacked {counted(outcome.layers, 'layer')} from {outcome.src} to {dst.value} and copied "
        f"{counted(outcome.copied_tensors, 'tensor')}; wrote {outcome.nbytes:,} bytes of tensors to {target}"
    )
    if outcome.left_out:
        say(f"Left out, as other weights or links out of the folder: {', '.join(outcome.left_out)}")
