"""`restride dequantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import options


def dequantize(
    source: Annotated[Path, Argument(metavar="IN", help="A quantised model's folder, or a .gguf file.")],
    target: Annotated[
        Path,
        Argument(metavar="OUT", help="A new or empty folder; for a .gguf file, a new .safetensors file."),
    ],
    dtype: Annotated[
        str | None,
        Option(
            "--dtype",
            metavar="DTYPE",
            help="For all floats. By default plain tensors keep theirs, and the others get the model's or float32.",
        ),
    ] = None,
    stored_15: options.Stored15 = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Turn a quantised checkpoint, or the tensors of a .gguf file, into plain floats.

    \b
      restride dequantize llama-fp8 llama
      restride dequantize llama-q4_k_m.gguf tensors.safetensors --dtype bfloat16
    """
    from restride._base.dtypes import as_dtype
    from restride._cli.checkpoints.dequantizing import dequantize_checkpoint, dequantize_gguf
    from restride._cli.checkpoints.summary import checked_device, say_what_else, spell_schemes
    from restride._cli.output import counted, progress_bar, say

    wanted, device = None if dtype is None else as_dtype(dtype), checked_device(device)
    if wanted and (wanted.kind != "float" or wanted.bits < 16):
        raise ArgumentError(f"--dtype is {wanted}, but a plain model has floats of 16 bits or more")
    with progress_bar(is_wanted=not quiet) as progress:
        if source.suffix.lower() == ".gguf" and not source.is_dir():
            outcome = dequantize_gguf(source, target, wanted, device, progress)
        else:
            outcome = dequantize_checkpoint(
                source, target, wanted, stored_15.meaning if stored_15 else None, device, progress
            )
    if quiet:
        return
    say(
        f"Dequantised {counted(outcome.layers, 'layer')} from {spell_schemes(outcome.sources)} to {outcome.dtype}; "
        f"wrote {outcome.written.nbytes:,} bytes of tensors to {target}"
    )
    if outcome.has_quantised_activations:
        say("The plain model does not quantise its activations, so it has no scales for them")
    say_what_else(outcome.written)
