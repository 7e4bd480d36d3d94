"""`restride convert --dtype` with no layouts."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.cli.samples import assert_equal, counting
from tests.weights.checkpoints import (
    NAMES,
    float_model,
    load_file,
    read_json,
    read_tensors,
    write_folder,
    write_model,
)
from tests.weights.reference import assert_tensors

MODEL = float_model() | {"scalar": np.array(1.5), "empty": np.ones((0, 3), "f4"), "mask": np.ones(3, bool)}
NORM = "model.layers.0.input_layernorm.weight"


def halved(tensors, *spared):
    return {
        name: values.astype(np.float16) if "float" in values.dtype.name and name not in spared else values
        for name, values in tensors.items()
    }


def test_a_folder(run):
    write_folder(MODEL, torch_dtype="bfloat16", text_config={"dtype": "bfloat16"})
    assert "Cast 10 tensors to float16 and copied 3" in run(
        "convert in out --dtype float16 --exclude '*norm*'"
    )
    assert_tensors(read_tensors(), halved(MODEL, NORM))
    wanted = {"model_type": "llama", "torch_dtype": "float16", "text_config": {"dtype": "float16"}}
    assert read_json("out/config.json") == wanted
    run("convert in few --dtype float16 --match '*norm*'")
    assert_tensors(read_tensors("few"), MODEL | halved({NORM: MODEL[NORM]}))
    assert read_json("few/config.json") == read_json("in/config.json")


def test_a_file_in_place(run):
    save_file(MODEL, "model.safetensors")
    run("convert model.safetensors model.safetensors --dtype half")
    assert_tensors(load_file("model.safetensors"), halved(MODEL))


def test_one_array_in_fortran_order_and_big_endian(run):
    np.save("x.npy", np.asfortranarray(counting(2, 3, 4, dtype=">f8")))
    run("convert x.npy y.npy --dtype float16")
    assert_equal(np.load("y.npy"), counting(2, 3, 4, dtype="float16"))


def test_a_recorded_tensor_keeps_its_layout(run):
    np.save("x.npy", counting(1, 3, 2, 2))
    run("convert x.npy a.safetensors --from NCHW --to NCHW4c")
    run("convert a.safetensors b.safetensors --dtype float16")
    run("convert b.safetensors y.npy --to NCHW")
    assert_equal(np.load("y.npy"), counting(1, 3, 2, 2, dtype="float16"))


def test_exclude_works_with_layouts_too(run):
    np.savez("in.npz", a=counting(2, 3), b=counting(2, 3))
    run("convert in.npz out.npz --from OI --to IO --exclude b")
    assert {name: values.shape for name, values in np.load("out.npz").items()} == {"a": (3, 2), "b": (2, 3)}


def test_a_value_that_does_not_fit(run, refusal):
    name = f"{NAMES[-1]}.weight"
    write_folder(MODEL | {name: np.float32([1, 1e6])}, shards=1)
    for line in ("in out", "in/model.safetensors out.safetensors"):
        assert f"tensor '{name}': its values lie between 0 and 1000000" in refusal(
            f"convert {line} --dtype float16"
        )
    run("convert in out --dtype float16 --saturate")
    assert read_tensors()[name].tolist() == [1, 65504]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in out --dtype float32", "use `restride dequantize --dtype float32`"),
        ("in out --dtype float8_e4m3fn", "see `restride quantize`"),
        ("in out --dtype int8", "for int8, give --from and --to"),
        ("in out --dtype float16 --std 2", "give the layout"),
        ("in out", "give the layout"),
        ("codes.npy y.npy --dtype float16", "no floats to cast"),
    ],
)
def test_refusals(refusal, line, message):
    write_model("gptq")
    np.save("codes.npy", np.arange(3))
    assert message in refusal(f"convert {line}")
