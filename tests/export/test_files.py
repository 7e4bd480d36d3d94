"""The command, the header, and what is refused."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.export.toolchains import Toolchain
from tests.support.processes import in_new_process

BYTES = rs.Format("W", "uint8")
PLAIN = "--from W --from-dtype uint8 --to W"
_NO_IDENTIFIERS = ["", "1f", "a-b", "../f", "f*/", "f\n", "é", "_f", "x" * 65]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "options",
    [
        "--from HWC --from-dtype uint8 --to CHW --size C=2,H=3 --mean=-1,0.5 --std 2 --dtype float16 --saturate --test",
        '--from "W; pad=W:1:2" --from-dtype int8 --from-quant 0.1:-3 --to "W; fill=7" --rounding toward_zero',
        '--from OI --from-dtype float32 --to OI --dtype uint4 --quant "float16:uint8 per O:1,I:32" --target cuda',
        '--from HW --from-dtype float32 --to "H|W4w" --target opencl',
        "--pixel-format gray --to HW --channels y --rotate 90 --mirror --resize 4x3 --fit letterbox --border 9 --test",
    ],
)
def test_the_headers_command_writes_the_same_bytes(restride, options):
    assert restride(f"export first --name f {options}").startswith("Wrote first")
    command = re.search(r"restride (export DIR .*)", Path("first/f.h").read_text())[1]
    restride(command.replace("DIR", "second/nested", 1))
    assert contents("first") == contents("second/nested")


def export_with_scales(folder):
    dst = rs.Format("OI2o", "int8", quant=rs.Quant(np.ones(1), np.ones(1, "int8"), {"O": 1}))
    rs.export(folder, rs.Format("IO", "float32"), dst, name="f")


def test_another_process_writes_the_same_bytes(tmp_path):
    export_with_scales(tmp_path / "here")
    in_new_process(export_with_scales, str(tmp_path / "there"))
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_the_header_says_what_the_function_does(tmp_path):
    dst = rs.Format("NC4c", "int8", quant=rs.Quant(np.ones(1, "float32"), 5, {"N": 2}))
    header, _ = rs.export(tmp_path, rs.Format("CN", "uint8"), dst, name="pack", mean=7, sizes={"C": 3})
    text = " ".join(header.read_text().replace("\n *", "").split())
    for words in (
        "CN: uint8[C][N]",
        "NC4c: int8[N][ceil(C / 4)][4]",
        "C = 3",
        "subtract the mean (7), divide by dst_scale",
        "add 5, and clamp to int8",
        "Padding holds the zero point",
        "float32[ceil(N / 2)]",
        "int pack(const void *src, void *dst, const float *dst_scale, int64_t n);",
    ):
        assert words in text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no star in a name")
def test_the_folder_is_not_in_the_files(restride):
    for folder in ("plain", "a*/#error b/*"):
        restride(f"export {shlex.quote(folder)} --name f {PLAIN}")
    assert contents("plain") == contents("a*/#error b/*")


@pytest.mark.parametrize(
    "name", [*_NO_IDENTIFIERS, "a__b", "int", "class", "main", "round", "size_t", "measure"]
)
def test_bad_names(name, tmp_path):
    with pytest.raises(rs.ArgumentError, match="name is"):
        rs.export(tmp_path / "out", BYTES, "W", name=name)
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["w", "src", "convert", "sizes", "test"])
def test_names_of_the_codes_own_variables_are_free(name, tmp_path):
    _, *sources = rs.export(tmp_path, BYTES, "W", name=name, test=True)
    Toolchain("g++ -x c++ -fsyntax-only").build(sources, tmp_path / "unused")


def test_the_name_of_a_kernel_is_taken(tmp_path):
    with pytest.raises(rs.ArgumentError, match="uses itself"):
        rs.export(tmp_path, BYTES, "W", name="gather", target="cuda")


def test_only_an_earlier_export_is_replaced(restride):
    restride(f"export . --name f {PLAIN}")
    restride(f"export . --name f {PLAIN} --dtype int16 --quiet")
    assert "int16" in Path("f.h").read_text()
    Path("f.c").write_text("int mine;\n")
    before = contents(".")
    assert "no export wrote it" in restride.refuses(f"export . --name f {PLAIN}")
    assert "not a folder" in restride.refuses(f"export f.c --name g {PLAIN}")
    assert contents(".") == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--from W --to W", "--from-dtype"),
        ("--to W", "give the source"),
        (f"{PLAIN} --rotate 0", "--rotate is for frames"),
        (f"{PLAIN} --size Q=3", "Q"),
        (f"{PLAIN} --std 0", "std"),
        (f"{PLAIN} --mean 0.485 --std 0.229", "0.485*255"),
        (f"{PLAIN} --dtype float17", "float17"),
        (f"{PLAIN} --quant float32", "cannot read --quant"),
        (f"{PLAIN} --quant 1,2", "one number"),
        (f'{PLAIN} --quant "2 per W:1"', "cannot read --quant"),
        (f'{PLAIN} --quant "float32:float32 per W:1"', "must hold integers"),
        ("--from OI --from-dtype float32 --to gguf.q4_0", "quantised weights"),
        ("--from WC --from-dtype uint8 --to CW --size C=3 --mean 1,2", "mean"),
    ],
)
def test_refusals(restride, options, words):
    assert words in restride.refuses(f"export out --name f {options}")
    assert not contents(".")


def test_refusals_in_python(tmp_path):
    with pytest.raises(rs.ArgumentError, match="'metal'"):
        rs.export(tmp_path, BYTES, "W", name="f", target="metal")
    with pytest.raises(rs.ArgumentTypeError, match="no dtype"):
        rs.export(tmp_path, "W", "W", name="f")
    with pytest.raises(rs.ArgumentTypeError, match="path"):
        rs.export(None, BYTES, "W", name="f")
    assert not contents(tmp_path)
