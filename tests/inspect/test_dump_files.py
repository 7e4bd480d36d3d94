"""`restride identify` on ONNX's tensors, and on numbers as programs print them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.inspect.test_identify import reference
from tests.support.backends import need

X = reference(3, 4, 10)
HWC = X.transpose(1, 2, 0)
ROWS = HWC.reshape(4, -1).tolist()
LINE = "--like x.npy --from CHW"


@pytest.fixture(autouse=True)
def _reference_file(restride):
    np.save("x.npy", X)


def table(separator, spell="{:.6f}".format, start=lambda row: "", end="\n"):
    return "".join(start(at) + separator.join(map(spell, row)) + end for at, row in enumerate(ROWS))


def with_comma(value):
    return f"{value:.6f}".replace(".", ",")


TEXTS = {
    "a column": table("\n", "{:.18e}".format),
    "tabs and CRLF": table("\t", end="\t\r\n"),
    "comments and captions": "# shape 4 10 3\nconv1 output (4, 10, 3)\n\n"
    + table(" ", start=lambda row: f"--- row {row} ---\n")
    + "took 3.5 ms\n",
    "labels": "".join(f"out[{at}] = {value:g}\n" for at, value in enumerate(HWC.flat)),
    "numbered lines": table(" ", start=lambda row: f"{row}: "),
    "pandas": "," + ",".join(map(str, range(30))) + "\n" + table(",", start=lambda row: f"{row},"),
    "numbered rows": table(" ", start=lambda row: f"[{row}] "),
    "pandas without a heading": table(",", start=lambda row: f"{row},"),
    "hexadecimal": table(" ", float.hex),
    "libtorch": "(1,.,.) =\n" + table(" ") + "[ CPUFloatType{4,10,3} ]\n",
    "after its shape": "torch.Size([4, 10, 3])\n" + table(" "),
    "one decimal": table(" ", "{:.1f}".format),
    "three digits": table(" ", "{:.3g}".format),
    "more captions than rows": table(", ", start=lambda row: f"row {row}\n", end=", \n") + "done\n",
    "settings": "bias = null\ndevice: N/A\n" + table(","),
    "a padded caption": "conv1" + "," * 29 + "\n" + table(",", end=",,\n"),
    "quoted": table(",", '"{:.6f}"'.format),
    "decimal commas": table(";", with_comma),
    "a column with decimal commas": table("\n", with_comma),
    "NumPy's repr": repr(HWC),
    "NumPy's str": str(HWC),
    "PyTorch's repr": f"tensor({np.array2string(HWC, precision=4, separator=', ')}, device='cuda:0',\n grad_fn=<Add>)",
    "JSON": json.dumps({"data": HWC.tolist(), "layout": "HWC"}),
    "C": "const float out[120] = {  // conv1\n" + table(", ", "{:.7f}f".format, end=",\n") + "};\n",
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text(restride, kind):
    Path("dump.txt").write_bytes(TEXTS[kind].encode())
    _, found, *rest = restride(f"identify dump.txt {LINE}").splitlines()
    assert found.startswith("HWC; dtype=float32 ")
    assert not any(word in found for word in ("header", "follow", "differ", "noise"))
    assert "Text has no dtype; these numbers were read as float32." in rest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_under_any_name(restride, encoding):
    Path("layer3.out").write_text(table(" "), encoding)
    assert "HWC; dtype=float32" in restride(f"identify layer3.out {LINE}")


@pytest.mark.parametrize("spelling", ["%.4f", "%g"])
def test_a_first_column_that_counts_may_be_data(restride, spelling):
    np.save("x.npy", counted := np.arange(120, dtype="float32").reshape(X.shape) / 10)
    np.savetxt("dump.txt", counted.reshape(-1, 10), spelling)
    assert restride(f"identify dump.txt {LINE}").splitlines()[1].split() == ["CHW;", "dtype=float32", "equal"]


def test_clipped_values_are_not_taken_for_few_digits(restride):
    np.save("x.npy", clipped := X.clip(0, 1))
    np.savetxt("dump.txt", (clipped + 0.045 * (clipped % 1 > 0)).reshape(-1, 10), "%.8f")
    assert "no layout" in restride.refuses(f"identify dump.txt {LINE}")


def test_half_of_a_raw_dump(restride):
    Path("dump.bin").write_bytes(X.tobytes()[:250])
    assert "check that the dump is whole" in restride.refuses(f"identify dump.bin {LINE}")


def test_a_c_header(restride):
    Path("out.h").write_text(TEXTS["C"])
    said = restride(f"identify out.h {LINE}")
    assert "HWC; dtype=float32" in said
    assert "cannot tell them apart" not in said


@pytest.mark.parametrize("place", [30, 31, 59])
@pytest.mark.parametrize(
    ("separator", "missing"),
    [
        (",", ""),
        (";", ""),
        ("\t", ""),
        (", ", ""),
        (",", "#N/A"),
        (",", "null"),
        ("\n", '""'),
        ("\n", "#NUM!"),
        ("\n", "1.#QNAN0"),
    ],
)
def test_nans_as_tables_have_them(restride, separator, missing, place):
    Path("dump.csv").write_text(
        table(separator, lambda value: missing if value == HWC.flat[place] else str(value))
    )
    h, w, c = np.unravel_index(place, HWC.shape)
    assert f"1 value differs, at C={c}, H={h}, W={w} (it is NaN)" in restride(f"identify dump.csv {LINE}")


def test_printed_codes_after_their_shape(restride):
    Path("dump.txt").write_text("4 10 3\n" + " ".join(map(str, np.rint(HWC[::-1] / 0.04).astype(int).flat)))
    assert "H is reversed; int8 with scale 0.04; after a header of 3 numbers" in restride(
        f"identify dump.txt {LINE}"
    )


def test_nans_as_c_libraries_print_them(restride):
    cells = [f"{value:g}" for value in HWC.flat]
    cells[3:6] = "nan", "-nan(ind)", "NaN"
    Path("dump.txt").write_text("\n".join(cells))
    assert "3 values differ, the first at C=0, H=0, W=1 (all are NaN)" in restride(
        f"identify dump.txt {LINE}"
    )


def test_text_as_the_reference(restride):
    Path("x.csv").write_text(table(","))
    X.tofile("dump.bin")
    assert "CHW; dtype=float32" in restride("identify dump.bin --like x.csv --from HWC --size H=4,W=10,C=3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (str(np.zeros((99, 99))), 'line 1 has "..." in place of some values'),
        ("\n" + "1.5 " * 20 + "lost 2.5", "line 2 has 'lost' among its numbers"),
        ("1,2,3\n#REF!,5,6", "line 2 has '#REF!' among its numbers"),
        ("1,2\n4,,6", "line 2 has an empty cell"),
        ("hello\n", "no line of numbers"),
        ("1 2 3", "120 values) into these 3 numbers; check that the dump is whole"),
    ],
)
def test_text_that_is_refused(restride, text, message):
    Path("dump.txt").write_text(text)
    assert message in restride.refuses(f"identify dump.txt {LINE}")


def test_onnx_tensors_on_either_side(restride):
    onnx = need("onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "input_0.pb")
    # This one lists its values, where the first has raw bytes.
    listed = onnx.helper.make_tensor("y", onnx.TensorProto.FLOAT16, HWC.shape, HWC.astype("float16").ravel())
    onnx.save_tensor(listed, "output_0.pb")
    said = restride("identify output_0.pb --like input_0.pb --from CHW")
    assert "HWC; dtype=float16  rounded to nearest" in said
    assert "header" not in said


def test_other_pb_files_are_refused(restride, monkeypatch):
    onnx = need("onnx")
    external = onnx.numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(external, "x.npy")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    for data in (external.SerializeToString(), model.SerializeToString(), b"\xff" * 9, b""):
        Path("y.pb").write_bytes(data)
        assert "not one ONNX tensor" in restride.refuses(f"identify y.pb {LINE}")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in restride.refuses(f"identify y.pb {LINE}")
