"""Casting the floats of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from restride._base.errors import ArgumentError
from restride._cli.checkpoints.checkpoint import opened_checkpoint
from restride._cli.checkpoints.settings import SECTION, copies_of_settings, files_with
from restride._cli.checkpoints.writing import Step, Written, check_target, write_checkpoint
from restride._cli.files.casts import Cast
from restride._cli.files.convert import FileJob, Progress, cast_jobs, concerning
from restride._cli.files.kinds import KINDS
from restride._cli.files.losses import Inspection
from restride._cli.files.region import Region
from restride._cli.files.tensors import FileTensor, quoted


def cast_checkpoint(
    source: Path, target: Path, cast: Cast, progress: Progress
) -> tuple[list[FileJob], Written]:
    if cast.dtype.bits < 16:
        raise ArgumentError(f"a model cannot use {cast.dtype} without scales; see `restride quantize`")
    with opened_checkpoint(source, "cast") as checkpoint:
        folder = checkpoint.folder
        check_target(folder, target)
        if copies_of_settings(folder):
            raise folder.refusal(
                f"it has a {SECTION}, so its floats are codes and scales; "
                f"use `restride dequantize --dtype {cast.dtype}`"
            )
        steps, jobs = casting(list(checkpoint.tensors.values()), cast)
        # Loaders cast every tensor to the dtype that the configuration gives, so that must suit most of them.
        floats = [job.result for job in jobs if job.result.dtype.kind == "float"]
        is_mostly_cast = 2 * sum(each.nbytes for each in floats if each.dtype == cast.dtype) >= sum(
            each.nbytes for each in floats
        )
        files = files_with(folder, None, cast.dtype) if folder.config and is_mostly_cast else {}
        return jobs, write_checkpoint(checkpoint, target, steps, files, progress)


def casting(tensors: Sequence[FileTensor], cast: Cast, advice: str = "") -> tuple[list[Step], list[FileJob]]:
    jobs = cast_jobs(tensors, cast, KINDS[".safetensors"])
    return [Step(job.source.name, [job.result], partial(_run, job, cast, advice)) for job in jobs], jobs


def _run(job: FileJob, cast: Cast, advice: str, region: Region) -> Iterator[int]:
    if job.change:
        with concerning(f"tensor {quoted(job.source.name)}"):
            inspection = Inspection(job.source, job.change, None, region.file, advice)
            inspection.refuse_losses(may_round=cast.may_round)
    return job.run(region)
