"""Options that mean the same in every command that has them."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


class RoundingName(StrEnum):
    nearest = "nearest"
    toward_zero = "toward_zero"


class Stored15Name(StrEnum):
    zero = "0"
    sixteen = "16"
    borrow = "borrow"

    @property
    def meaning(self) -> Literal[0, 16, "borrow"]:
        return 0 if self == "0" else 16 if self == "16" else "borrow"


ModelFolder = Annotated[
    Path, Argument(metavar="MODEL_DIR", help="A folder with config.json and .safetensors shards.")
]
NewFolder = Annotated[Path, Argument(metavar="OUT_DIR", help="The folder to write: a new or an empty one.")]
SchemeName = Annotated[
    str,
    Option("--to", metavar="SCHEME", help="The scheme to write, such as fp8_channel, ct_int4, awq or mlx4."),
]
Stored15 = Annotated[
    Stored15Name | None,
    Option("--stored-15", help="The zero point that a stored 15 stands for in gptq, where loaders disagree."),
]
SourceDType = Annotated[
    str | None,
    Option("--from-dtype", metavar="DTYPE", help="The source's dtype, where no file or format says it."),
]
DType = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="The result's dtype, such as float16.")]
Sizes = Annotated[
    list[str] | None,
    Option(
        "--size", "--sizes", metavar="AXIS=N,...", help="Logical extents, such as C=3 or N=1,C=3,H=224,W=224."
    ),
]
Patterns = Annotated[
    list[str] | None,
    Option("--match", metavar="GLOB", help="Only tensors with such a name. May be given several times."),
]
Excluded = Annotated[
    list[str] | None,
    Option(
        "--exclude",
        metavar="GLOB",
        help="Leave tensors with such a name as they are. May be given several times.",
    ),
]
Mean = Annotated[
    str | None,
    Option(
        "--mean",
        metavar="X,...",
        help="Subtract this: one number or one for each C, in the source's units (0 to 255 for a photograph).",
    ),
]
Std = Annotated[
    str | None, Option("--std", metavar="X,...", help="Then divide by this. 0.229*255 is a number too.")
]
RoundingMode = Annotated[
    RoundingName, Option("--rounding", help="How a cast rounds; nearest has ties to even.")
]
Saturate = Annotated[
    bool, Option("--saturate", help="Let overflow give a float type's largest value instead of infinity.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only errors.")]
Device = Annotated[
    str, Option("--device", metavar="DEVICE", help="Where to convert: cpu, cuda[:n] or opencl[:n].")
]
