"""`restride convert` on .npz and .safetensors files, and the formats that the latter record."""

import json
import zipfile
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.cli.samples import DATA, assert_equal, counting, packed, safetensors_bytes
from tests.support.backends import need, unavailable

MODEL = {
    "conv.weight": counting(6, 3, 2, 2),
    "conv.bias": counting(6),
    "head.conv.weight": counting(5, 6, 1, 1),
    "head.fc.weight": counting(3, 5),
    "mask": counting(3) > 1,
    "steps": np.array(7),
}
CONVOLUTIONS = ("conv.weight", "head.conv.weight")


def mnn_conv(weight):
    return packed(weight, "OIHW", "IOHW", ("O", 4, 1))


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def assert_tensors(actual, expected):
    assert set(actual) == set(expected)
    for name, tensor in expected.items():
        assert_equal(actual[name], tensor)


@pytest.fixture(autouse=True)
def _model(restride):
    save_file(MODEL, "model.safetensors", {"format": "pt", "note": "déjà vu"})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_converts_those_whose_rank_fits_and_copies_the_others(restride, save):
    save("model.npz", **MODEL)
    said = restride("convert model.npz packed.npz --from OIHW --to mnn.conv")
    with np.load("packed.npz") as result:
        assert list(result) == list(MODEL)
        assert_tensors(result, MODEL | {name: mnn_conv(MODEL[name]) for name in CONVOLUTIONS})
    assert "Converted 2 tensors and copied 4" in said


def test_copies_whatever_numpy_saves_without_pickling(restride):
    odd = {
        "labels": np.array(["cat", "giraffe"]),
        "fortran": np.asfortranarray(counting(2, 1, 3)),
        "when": np.array(["2020-01-01"], ">M8[D]"),
        "rows": np.array([(1, 2.5)], [("é", "i2"), ("b", ">f8")]),
        "a/b": np.empty((0, 3)),
    }
    np.savez("odd.npz", w=counting(2, 3), big=counting(4, dtype=">i2"), **odd)
    restride("convert odd.npz out.npz --from NK --to KN --match w")
    with np.load("out.npz") as result:
        assert_tensors(result, {"w": counting(2, 3).T, "big": counting(4, dtype="<i2"), **odd})
    assert "cannot hold 'labels'" in restride.refuses("convert odd.npz out.safetensors --from NK --to KN")


def test_copies_dtypes_that_it_cannot_convert(restride):
    header = {
        "w": {"dtype": "U8", "shape": [2, 2], "data_offsets": [0, 4]},
        "fp4": {"dtype": "F4", "shape": [2, 4], "data_offsets": [4, 8]},
    }
    Path("x.safetensors").write_bytes(safetensors_bytes(header, b"abcdwxyz"))
    restride("convert x.safetensors y.safetensors --from NK --to KN")
    written = Path("y.safetensors").read_bytes()
    assert written.endswith(b"acbdwxyz")
    assert json.loads(written[8:-8])["fp4"] == header["fp4"]


def test_records_formats_so_that_the_way_back_needs_only_to(restride):
    restride("convert model.safetensors packed.safetensors --from OIHW --to mnn.conv")
    metadata = metadata_of("packed.safetensors")
    assert json.loads(metadata.pop("restride.v1")) == {
        "conv.weight": {"format": "IOHW4o; dtype=float32", "sizes": {"I": 3, "O": 6, "H": 2, "W": 2}},
        "head.conv.weight": {"format": "IOHW4o; dtype=float32", "sizes": {"I": 6, "O": 5, "H": 1, "W": 1}},
    }
    assert metadata == {"format": "pt", "note": "déjà vu"}
    restride("convert packed.safetensors back.safetensors --to OIHW")
    assert_tensors(load_file("back.safetensors"), MODEL)


def test_each_pass_keeps_the_records_of_the_others(restride):
    for step in ("--from OIHW --to mnn.conv_image", "--from OI --to IO4o", "--to OIHW", "--to OI"):
        restride(f"convert model.safetensors model.safetensors {step}")
    assert_tensors(load_file("model.safetensors"), MODEL)


def test_every_tensor_is_aligned_to_its_elements(restride):
    restride("convert model.safetensors out.safetensors --from OI --to IO --dtype int8")
    written = Path("out.safetensors").read_bytes()
    start = 8 + int.from_bytes(written[:8], "little")
    header = json.loads(written[8:start])
    for name, tensor in load_file("out.safetensors").items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_match_narrows_the_choice(restride):
    restride("convert model.safetensors out.safetensors --from OIHW --to mnn.conv --match 'head.*'")
    assert_tensors(
        load_file("out.safetensors"), MODEL | {"head.conv.weight": mnn_conv(MODEL["head.conv.weight"])}
    )


def test_match_takes_one_tensor_out(restride):
    restride("convert model.safetensors out.npy --from OIHW --to mnn.conv --match conv.weight")
    assert_equal(np.load("out.npy"), mnn_conv(MODEL["conv.weight"]))


def test_a_record_that_another_tool_left_behind_is_not_believed(restride):
    restride("convert model.safetensors a.safetensors --from OI --to IO")
    save_file({"head.fc.weight": counting(2, 7)}, "b.safetensors", metadata_of("a.safetensors"))
    assert "no longer fits" in restride.refuses("convert b.safetensors c.npy --to OI")
    restride("convert b.safetensors c.npy --from IO --to OI")
    assert_equal(np.load("c.npy"), counting(2, 7).T)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.safetensors o.npz --to OIHW", "it records no layouts"),
        ("model.safetensors o.npz --from HWC --to CHW", "none of its tensors fits --from HWC"),
        ("model.safetensors o.npz --from OIHW --to IOHW --match 'x*'", "no tensor matches 'x*'"),
        (
            "model.safetensors o.npz --from OIHW --to IOHW --match '*fc*'",
            "tensor 'head.fc.weight': the array",
        ),
        ("model.safetensors o.npz --from OIHW --to mnn.depthwise", "tensor 'conv.weight': mnn.depthwise"),
        ("model.safetensors o.npy --from OI --to IO", "name one of its 6 tensors with --match"),
        ("packed.safetensors o.npy --from OIHW --to HWIO --match conv.weight", "says that it is IOHW4o"),
        ("packed.safetensors o.npy --to OIHW --size O=8 --match conv.weight", "says O=6, not 8"),
    ],
)
def test_refusals(restride, line, message):
    restride("convert model.safetensors packed.safetensors --from OIHW --to mnn.conv")
    assert message in restride.refuses(f"convert {line}")


def test_names_stay_text(restride, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    names = ["[bold red]a[/]", "[/b]:smile:", "c\x1b]0;title\x07\n\u202ed"]
    save_file(dict.fromkeys(names, counting(2, 3)), "odd.safetensors")
    status, out, err = restride.run("convert odd.safetensors out.safetensors --from NK --to KN")
    assert status == 0
    for shown in (*names[:2], r"c\x1b]0;title\x07\n\u202ed"):
        assert shown in out
    assert "\x1b]" not in out + err
    assert "72/72 bytes" in err
    assert set(load_file("out.safetensors")) == set(names)
    restride.run("convert out.safetensors one.npy --to NK --match '[bold red]a[/]'")
    assert_equal(np.load("one.npy"), counting(2, 3))


def test_opens_a_file_with_version_1_records(restride):
    sample = DATA / "stored" / "records-v1.safetensors"
    restride(f"convert '{sample}' a.safetensors --to OIHW --dtype float32")
    restride("convert a.safetensors a.safetensors --to NCHW --dtype float32")
    restride("convert a.safetensors a.safetensors --to CHW")
    expected = {
        "filter": counting(6, 3, 2, 2),
        "padded": counting(1, 3, 2, 2),
        "image": counting(2, 5, 2, 3),
        "planes": counting(2, 3, 3),
        "untouched": counting(4, dtype="int64"),
    }
    assert_tensors(load_file("a.safetensors"), expected)
    assert metadata_of("a.safetensors")["note"] == "kept"


def test_refuses_records_of_a_newer_version(restride):
    save_file(MODEL, "new.safetensors", {"restride.v2": "{}"})
    complaint = restride.refuses("convert new.safetensors o.npz --from OIHW --to HWIO")
    assert "'restride.v2', but this restride reads only 'restride.v1'; upgrade restride" in complaint


def test_resnet18_goes_to_mnn_conv_in_float16_and_back(restride):
    hub = need("huggingface_hub")
    try:
        path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        unavailable("network", f"cannot download resnet18: {error}")
    said = restride(f"convert '{path}' packed.safetensors --from OIHW --to mnn.conv --dtype float16")
    restride("convert packed.safetensors back.safetensors --to OIHW")

    original = load_file(path)
    halves = {name: tensor.astype("float16") for name, tensor in original.items() if tensor.ndim == 4}
    assert "Converted 20 tensors and copied 102" in said
    assert_tensors(
        load_file("packed.safetensors"), original | {n: mnn_conv(half) for n, half in halves.items()}
    )
    assert_tensors(load_file("back.safetensors"), original | halves)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        ("--to IO --dtype float16", "float16"),
        ("--to 'IO; dtype=float16'", "float16"),
        ("--to 'IO; dtype=int8; quant=1'", "int8"),
    ],
)
def test_integers_keep_their_dtype_unless_they_are_asked_for(restride, cast, dtype):
    integers = {"ids": np.array([[70001, 70002]]), "codes": np.uint8([[0x1F, 0xF1]]), "q": np.int8([[-3, 4]])}
    np.savez("m.npz", fc=np.ones((5, 8), "float32"), **integers)
    restride(f"convert m.npz cast.npz --from OI {cast}")
    with np.load("cast.npz") as result:
        assert_tensors(result, {"fc": np.ones((8, 5), dtype)} | {name: x.T for name, x in integers.items()})
    restride(f"convert m.npz q.npy --from OI {cast} --match q")
    assert_equal(np.load("q.npy"), integers["q"].T.astype(dtype))


def test_a_cast_that_would_reach_only_integers_needs_them_named(restride):
    np.savez("m.npz", codes=np.uint8([[1, 2]]), scales=np.ones(1))
    assert "name them with --match" in restride.refuses("convert m.npz m.npz --from OI --to OI --dtype half")
    np.savez("m.npz", a=np.uint8([[1, 2]]), b=np.uint8([[3, 4]]))
    restride("convert m.npz m.npz --from OI --to OI --dtype half")
    with np.load("m.npz") as result:
        assert_tensors(result, {"a": np.float16([[1, 2]]), "b": np.float16([[3, 4]])})


@pytest.mark.parametrize(
    "dst", ["OI; dtype=int4; quant=4", "OI; dtype=int8; quant=0.5", "IO4o", "OI; pad=I:1:1"]
)
def test_a_copy_may_not_lose_its_record(restride, dst):
    restride(f"convert model.safetensors model.safetensors --from OI --to '{dst}'")
    complaint = restride.refuses("convert model.safetensors out.npz --from OIHW --to HWIO")
    assert "tensor 'head.fc.weight'" in complaint
    assert "write a .safetensors file" in complaint


@pytest.mark.parametrize(("given", "kept"), [(None, {"format": "pt"}), ({"format": "np"}, {"format": "np"})])
def test_records_leave_a_checkpoint_loadable(restride, given, kept):
    save_file(MODEL, "model.safetensors", given)
    restride("convert model.safetensors model.safetensors --from OI --to OI --dtype float16")
    assert metadata_of("model.safetensors") == kept | {"restride.v1": ANY}


def test_members_that_are_no_arrays_are_passed_over_or_copied(restride):
    np.savez("m.npz", w=counting(2, 3), settings=np.array({"epochs": 3}))
    with zipfile.ZipFile("m.npz", "a") as archive:
        archive.writestr("notes.txt", "hello")
        others = {name: archive.read(name) for name in ("settings.npy", "notes.txt")}
    restride("convert m.npz w.npy --from NK --to KN --match w")
    assert_equal(np.load("w.npy"), counting(2, 3).T)
    restride("convert m.npz m.npz --from NK --to KN --match w")
    with zipfile.ZipFile("m.npz") as archive:
        assert {name: archive.read(name) for name in others} == others
    assert "never loaded" in restride.refuses("convert m.npz s.npy --from N --to N --match settings")
    assert "never loaded" in restride.refuses("identify m.npz --like w.npy --from KN --match settings")
    assert "cannot hold 'settings'" in restride.refuses("convert m.npz m.safetensors --from NK --to KN")


def test_each_match_must_pick_a_tensor_that_fits(restride):
    np.savez("m.npz", fc=np.ones((5, 8)), conv=np.ones((2, 2, 3, 3)))
    assert "tensor 'conv'" in restride.refuses(
        "convert m.npz o.npz --from OI --to IO --match fc --match conv"
    )
    assert "Converted 1 tensor" in restride("convert m.npz o.npz --from OI --to IO --match '*c*'")
