"""`restride repack`."""

from __future__ import annotations

from restride._cli import options


def repack(
    source: options.ModelFolder,
    target: options.NewFolder,
    dst: options.SchemeName,
    stored_15: options.Stored15 = None,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Repack a quantised checkpoint to another scheme, without loss.

    The source's scheme is read from its configuration. What the target cannot hold is refused, and nothing
    is ever requantised.

    \b
      restride repack llama-gptq llama-awq --to awq
      restride repack llama-int4 llama-mlx --to mlx4
    """
    from restride._cli.checkpoints.repacking import repack_checkpoint
    from restride._cli.checkpoints.summary import checked_device, say_what_else, spell_schemes, warn
    from restride._cli.output import counted, progress_bar, say
    from restride._weights import find_scheme

    scheme, device = find_scheme(dst), checked_device(device)
    with progress_bar(is_wanted=not quiet) as progress:
        outcome = repack_checkpoint(
            source, target, scheme, stored_15.meaning if stored_15 else None, device, progress
        )
    warn(outcome.warning)
    if quiet:
        return
    say(
        f"Repacked {counted(outcome.layers, 'layer')} from {spell_schemes(outcome.sources)} to {scheme.name} and "
        f"copied {counted(outcome.copied, 'tensor')}; wrote {outcome.written.nbytes:,} bytes of tensors to {target}"
    )
    say_what_else(outcome.written, outcome.settings)
