"""`restride quantize`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from restride._cli import options

_WORST_SHOWN = 5


def quantize(
    source: options.ModelFolder,
    target: options.NewFolder,
    dst: options.SchemeName,
    group: Annotated[
        int | None,
        Option("--group", metavar="N", help="How many inputs share a scale, or -1 for a whole row."),
    ] = None,
    asymmetric: Annotated[
        bool, Option("--asymmetric", help="Give each group a zero point of its own.")
    ] = False,
    excluded: options.Excluded = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Round the linear layers of a checkpoint to the nearest codes of a scheme.

    Embeddings, norms, routers and the output head stay as they are, and the configuration says so.

    \b
      restride quantize llama llama-fp8 --to fp8_channel
      restride quantize llama llama-int4 --to ct_int4 --group 64 --exclude "*.down_proj.*"
    """
    from restride._cli.checkpoints.quantizing import QuantizeRequest, quantize_checkpoint
    from restride._cli.checkpoints.summary import checked_device, examples, say_what_else, warn
    from restride._cli.output import counted, print_table, progress_bar, say
    from restride._weights import QuantizeTask, find_scheme

    scheme = find_scheme(dst)
    task = QuantizeTask(scheme, scheme.groups[0] if group is None else group, not asymmetric)
    task.check_options()
    request = QuantizeRequest(task, excluded or (), checked_device(device), measures_errors=not quiet)
    with progress_bar(is_wanted=not quiet) as progress:
        outcome = quantize_checkpoint(source, target, request, progress)
    warn(outcome.warning)
    if quiet:
        return
    worst = sorted(outcome.errors.items(), key=lambda pair: -pair[1])[:_WORST_SHOWN]
    print_table(("worst layers", "relative error"), [(name, f"{error:.2%}") for name, error in worst])
    before, after = outcome.nbytes_before, outcome.written.nbytes
    say(
        f"Quantised {counted(outcome.layers, 'layer')} to {scheme.name}; wrote {after:,} bytes of tensors "
        f"to {target}, {after / before:.1%} of {before:,}"
    )
    if outcome.plain_stacks:
        say(f"These stacks of experts stay floats: {examples(outcome.plain_stacks)}")
    say_what_else(outcome.written, outcome.settings)
