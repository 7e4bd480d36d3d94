"""`restride info`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from restride._base.errors import Error

if TYPE_CHECKING:
    from restride._cli.checkpoints.checkpoint import Checkpoint
    from restride._cli.files.tensors import FileTensor


def info(
    source: Annotated[
        Path, Argument(metavar="IN", help="A model's folder, a .gguf file, or any file that `convert` reads.")
    ],
) -> None:
    """List the tensors of a checkpoint or a file, and say how they are quantised.

    \b
      restride info llama-gptq
    """
    from restride._cli.checkpoints.checkpoint import opened_checkpoint
    from restride._cli.files import gguf
    from restride._cli.files.kinds import kind_to_read, opened
    from restride._cli.files.region import check_exists
    from restride._cli.output import say

    check_exists(source)
    if source.is_dir():
        with opened_checkpoint(source, "read") as checkpoint:
            _list(list(checkpoint.tensors.values()))
            say(f"Scheme: {_scheme_of(checkpoint)}")
        return
    is_gguf = source.suffix.lower() == ".gguf"
    with gguf.opened_whole(source) if is_gguf else opened(source, kind_to_read(source).read) as contents:
        _list(contents.tensors)
    if names := {each.type_name for each in contents.tensors if isinstance(each, gguf.QuantisedTensor)}:
        say(f"Scheme: {', '.join(sorted(names))}")


def _list(tensors: Sequence[FileTensor]) -> None:
    from restride._cli.files.gguf import QuantisedTensor
    from restride._cli.files.request import is_current
    from restride._cli.output import counted, print_table, say

    def row(tensor: FileTensor) -> tuple[str, ...]:
        if isinstance(tensor, QuantisedTensor):
            return (
                tensor.name,
                tensor.type_name,
                str(tensor.weight_shape),
                f"{tensor.nbytes:,}" if tensor.scheme else "?",
            )
        kind = tensor.record.format if tensor.record and is_current(tensor) else tensor.dtype
        return tensor.name, str(kind), str(tensor.shape), f"{tensor.nbytes:,}"

    print_table(("tensor", "type", "shape", "bytes"), map(row, tensors))
    say(f"{counted(len(tensors), 'tensor')}, {sum(tensor.nbytes for tensor in tensors):,} bytes")


def _scheme_of(checkpoint: Checkpoint) -> str:
    from restride._cli.checkpoints.layers import Layers
    from restride._cli.checkpoints.methods import read_quantization
    from restride._cli.checkpoints.settings import copies_of_settings
    from restride._cli.output import counted

    if not copies_of_settings(checkpoint.folder):
        return "none; it is not quantised"
    try:
        quantization = read_quantization(checkpoint.folder)
        layers = Layers(checkpoint, quantization, None)
    except Error as error:
        return f"unknown; {error}"
    kinds = dict.fromkeys(
        claim.scheme.name
        + (f" with {claim.bits} bits" if claim.bits else "")
        + {None: "", -1: " in whole rows"}.get(claim.group, f" in groups of {claim.group}")
        for claim in (*quantization.claims, *quantization.by_layer.values())
    )
    return f"{' and '.join(kinds)}, for {counted(len(layers), 'layer')}"
