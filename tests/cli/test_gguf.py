"""Files that the gguf package wrote."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.backends import need
from tests.weights.checkpoints import load_file
from tests.weights.formats import ARRAYS, CASES, tensors_of, values_of

TYPES = [case for case in CASES if re.match(r"i?q\d|.*_gguf", case)]
NORM = np.arange(5, dtype=np.float32)


def write_gguf(tensors, **options):
    """A tensor is an array, or its blocks and the name of their type."""
    gguf = need("gguf")
    writer = gguf.GGUFWriter("in.gguf", "llama", **options)
    if not options:
        writer.add_custom_alignment(64)
    writer.add_token_list(["a", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(
            name, values, raw_dtype=kind and gguf.GGMLQuantizationType[kind.removesuffix("_gguf").upper()]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks_of(case):
    return tensors_of(case)["blocks"], case


def test_every_type(run):
    write_gguf({case: blocks_of(case) for case in TYPES} | {"norm": NORM, "half": NORM.astype("f2")})
    assert f"{len(TYPES)} layers" in run("dequantize in.gguf out.safetensors")
    tensors = load_file("out.safetensors")
    for name, values in (
        {case: values_of(case) for case in TYPES} | {"norm": NORM, "half": NORM.astype("f2")}
    ).items():
        np.testing.assert_array_equal(tensors[name], values, strict=True)
    report = run("info in.gguf")
    assert re.search(rf"q4_k +q4_k +{re.escape(str(values_of('q4_k').shape))}", report)
    assert f"Scheme: {', '.join(sorted(TYPES))}" in report


def test_the_numbers_of_the_oldest_types(run):
    gguf = need("gguf")
    blocks = {
        name: gguf.quantize(ARRAYS["input"][-1], gguf.GGMLQuantizationType[name]) for name in ("Q4_0", "Q8_0")
    }
    write_gguf({name: (values, name) for name, values in blocks.items()} | {"norm": NORM})
    run("dequantize in.gguf out.safetensors --dtype float16")
    expected = {
        name: gguf.dequantize(values, gguf.GGMLQuantizationType[name]) for name, values in blocks.items()
    }
    for name, values in (expected | {"norm": NORM}).items():
        np.testing.assert_array_equal(load_file("out.safetensors")[name], values.astype("f2"), strict=True)


def test_a_stack_of_nvfp4_with_a_scale_for_each_expert(run):
    blocks, case = blocks_of("nvfp4_gguf")
    write_gguf({"exps.weight": (np.stack([blocks, blocks]), case), "exps.scale": np.float32([2, 0.5])})
    run("dequantize in.gguf out.safetensors")
    [values] = load_file("out.safetensors").values()
    np.testing.assert_array_equal(values, np.stack([values_of(case) * 2, values_of(case) / 2]))


def test_a_model_in_parts_is_read_whole(run, refusal):
    write_gguf({"a": NORM, "b": NORM + 1}, split_max_tensors=1)
    assert "2 tensors" in run("info in-00002-of-00002.gguf")
    run("dequantize in-00001-of-00002.gguf out.safetensors")
    assert {name: each[0] for name, each in load_file("out.safetensors").items()} == {"a": 0, "b": 1}
    Path("in-00002-of-00002.gguf").rename("in.gguf")
    assert "in-00002-of-00002.gguf" in refusal("dequantize in-00001-of-00002.gguf other.safetensors")
    assert "one of 2 parts" in refusal("dequantize in.gguf other.safetensors")


def test_no_file_is_replaced(run, refusal):
    write_gguf({"a": NORM})
    Path("out.safetensors").write_text("mine")
    assert "it exists" in refusal("dequantize in.gguf out.safetensors")


def test_a_type_that_is_not_read_is_named(run, refusal):
    write_gguf({"odd.weight": (np.zeros((1, 66), np.uint8), "iq2_xxs")})
    assert "odd.weight has the type iq2_xxs" in refusal("dequantize in.gguf out.safetensors")
    assert "go into a .safetensors file" in refusal("dequantize in.gguf out")
    assert "iq2_xxs" in run("info in.gguf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated: 'w' ends"),
        (lambda data: data[:50], "truncated within its header"),
        (lambda data: b"GGML" + data[4:], "not in the GGUF format"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "damaged"),
    ],
)
def test_damaged_files(refusal, damage, message):
    write_gguf({"w": blocks_of("q4_k")})
    Path("in.gguf").write_bytes(damage(Path("in.gguf").read_bytes()))
    assert message in refusal("dequantize in.gguf out.safetensors")
