"""Missing, truncated, foreign and hostile files get one clear line."""

import io
import json
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from PIL import Image

import restride as rs
from restride._cli.files import npy, npz, pictures, safetensors
from restride._cli.files.convert import _jobs
from restride._cli.files.kinds import KINDS
from restride._cli.files.request import FileRequest
from tests.cli.samples import DATA, counting, noise, npy_bytes, safetensors_bytes

OPTIONS = "out.npz --from HWC --to CHW"


def written_by(save, *arguments, **options):
    stream = io.BytesIO()
    save(stream, *arguments, **options)
    return stream.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def npy_claiming(descr="'<f4'", shape="(2, 3, 4)", order="False"):
    return npy_bytes(f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}", bytes(96))


def tensor(**changes):
    return {"dtype": "F32", "shape": [2, 3, 4], "data_offsets": [0, 96]} | changes


def recording(entries):
    return safetensors_bytes({"__metadata__": {"restride.v1": json.dumps(entries)}, "x": tensor()}, bytes(96))


GOOD = {
    "deep.png": bytes(png_encode(noise(9, 8, 3, dtype="uint16"))),
    "deep.tif": written_by(tifffile.imwrite, noise(9, 8, 3, dtype="uint16")),
    "a.npy": written_by(np.save, counting(2, 3, 4)),
    "a.npz": written_by(np.savez, x=counting(2, 3, 4), y=counting(3)),
    "b.npz": written_by(np.savez_compressed, x=counting(2, 3, 4), y=counting(3)),
    "a.safetensors": recording({"x": {"format": "HWC; dtype=float32", "sizes": {"H": 2, "W": 3, "C": 4}}}),
    "b.safetensors": (DATA / "stored" / "records-v1.safetensors").read_bytes(),
    **{
        f"a.{kind}": written_by(Image.fromarray(noise(9, 8, 3)).save, kind)
        for kind in ("png", "jpeg", "gif", "bmp")
    },
}


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".bin", ".png"])
def test_a_missing_file(restride, suffix):
    with pytest.raises(FileNotFoundError) as missing:
        Path("a").stat()
    wording = missing.value.strerror.lower().rstrip(".")
    assert f"cannot read 'a{suffix}': {wording}" in restride.refuses(f"convert a{suffix} {OPTIONS}")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_folder_and_a_pipe(restride):
    Path("a.npy").mkdir()
    os.mkfifo("b.npy")
    Path("c.npy").write_bytes(GOOD["a.npy"])
    for source, target in ("ac", "bc", "ca", "cb"):
        assert "name a file" in restride.refuses(f"convert {source}.npy {target}.npy --from HWC --to CHW")


@pytest.mark.parametrize("name", GOOD)
def test_a_truncated_file(restride, name):
    for length in (0, 3, 9, 40, len(GOOD[name]) // 2, len(GOOD[name]) - 30):
        Path(name).write_bytes(GOOD[name][:length])
        assert f"cannot read '{name}'" in restride.refuses(f"convert {name} {OPTIONS}")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.png"])
def test_a_file_of_another_kind(restride, name):
    for other in {"a.npy", "a.npz", "a.safetensors", "a.png"} - {name}:
        Path(name).write_bytes(GOOD[other])
        assert " not " in restride.refuses(f"convert {name} {OPTIONS}")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez), ("a.pt", np.save)])
def test_nothing_is_unpickled(restride, name, save):
    Path(name).write_bytes(written_by(save, np.array([Trap()])))
    assert "never loaded" in restride.refuses(f"convert {name} {OPTIONS}")
    assert not Path("sprung").exists()


DAMAGED = [
    ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "its header claims 4,294,967,295 bytes"),
    ("a.npy", b"\x93NUMPY\x09\x00", "version 9"),
    ("a.npy", npy_claiming(shape=f"({1 << 40}, 1000)"), "it is truncated"),
    ("a.npy", npy_claiming(shape=f"(0, {1 << 60}, {1 << 60})"), "a possible shape"),
    ("a.npy", npy_claiming(shape="(-2, -3, 4)"), "a possible shape"),
    ("a.npy", npy_claiming(shape="(" * 5000), "header is damaged"),
    ("a.npy", npy_claiming(shape="(" + "-" * 50_000 + "1,)"), "header is damaged"),
    ("a.npy", npy_claiming(order="__import__('os').mkdir('sprung')"), "header is damaged"),
    ("a.npy", npy_claiming(descr="'<q9'"), "dtype '<q9' is unknown"),
    ("a.npy", npy_claiming(descr="'<U3'", shape="(2, 2, 2)"), "can only be copied"),
    ("a.npy", GOOD["a.npy"] * 2, "224 bytes follow the array"),
    ("a.npz", zipped({}), "holds no tensors"),
    ("a.npz", zipped({"notes.txt": "hello"}), "its member 'notes.txt': it is not in the .npy format"),
    ("a.npz", zipped({"x.npy": GOOD["a.npy"], "x": GOOD["a.npy"]}), "two arrays of one name"),
    ("a.npz", zipped({"x.npy": GOOD["a.npy"]}, zipfile.ZIP_BZIP2), "that NumPy does not use"),
    ("a.npz", written_by(np.savez, x=np.ones((40, 40, 4), "u1")).replace(b"\1" * 6400, b"\2" * 6400), "CRC"),
    ("a.safetensors", b"\xff" * 8 + b"{}", "the limit is 100,000,000"),
    ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.safetensors", safetensors_bytes(b'{"x":' + b"[" * 100_000), "not JSON"),
    ("a.safetensors", safetensors_bytes(b'{"x":{},"x":{}}'), "distinct names"),
    ("a.safetensors", safetensors_bytes({"\ud800": tensor()}, bytes(96)), "not JSON"),
    ("a.safetensors", safetensors_bytes({"x": tensor(dtype="F7")}, bytes(96)), "unknown dtype 'F7'"),
    ("a.safetensors", safetensors_bytes({"x": tensor(shape=[1 << 70])}, bytes(96)), "do not agree"),
    ("a.safetensors", safetensors_bytes({"x": tensor(data_offsets=[-8, 88])}, bytes(96)), "starts at -8"),
    ("a.safetensors", safetensors_bytes({"x": tensor(), "y": tensor()}, bytes(96)), "starts at 0, not 96"),
    ("a.safetensors", safetensors_bytes({"__metadata__": {"a": 1}}), "must map text to text"),
    ("a.safetensors", recording([]), "not a JSON object"),
    ("a.safetensors", recording({"x": {"format": "HWC", "sizes": {}}}), "needs a format with a dtype"),
    ("a.safetensors", recording({"x": {"format": "H\x1b\nW", "sizes": {}}}), "bad layout"),
    ("a.safetensors", recording({"x": {"format": "C; dtype=int8", "sizes": {"C": 1 << 70}}}), "too large"),
    ("a.ppm", b"P6 100000 100000 255\n", "exceeds limit"),
    ("a.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
]


@pytest.mark.parametrize(("name", "data", "message"), DAMAGED, ids=[f"{n} {m}" for n, _, m in DAMAGED])
def test_a_damaged_file(restride, name, data, message):
    Path(name).write_bytes(data)
    assert message in restride.refuses(f"convert {name} {OPTIONS}")
    assert [path.name for path in Path().iterdir()] == [name]


def mutated(data, rng):
    """Most changes fall in the headers, which lie at the start or, in a zip archive, at the end."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice([rng.randrange(len(data)), rng.randrange(128), -rng.randrange(2, 128)])
        new = rng.choice(
            [rng.randbytes(1), b"\xff\xff\xff\x7f", b"\0", rng.choice(b'019-.,:[]{}()"e').to_bytes()]
        )
        data[at : at + len(new) or None] = new
    return bytes(data)


@pytest.mark.parametrize("name", GOOD)
def test_a_reader_gives_whole_tensors_or_a_file_error(name):
    read = {".npy": npy.read, ".npz": npz.read, ".safetensors": safetensors.read}.get(name[1:], pictures.read)
    rng, refused = random.Random(name), 0
    for _ in range(400):
        file = io.BytesIO(mutated(GOOD[name], rng))
        file.name = name
        try:
            for each in read(file).tensors:
                with each.open() as region:
                    assert region.read(0, region.nbytes).size == each.nbytes
        except rs.FileError:
            refused += 1
    assert 0 < refused < 400


def test_any_record_gives_a_plan_of_the_right_size_or_an_error():
    rng, planned = random.Random(0), 0
    layouts = [
        "HWC",
        "HWC",
        "HWC",
        "HWC2c",
        "H|WC",
        "mnn.depthwise",
        "",
        "HW9999999999999999999999wC",
        "H" * 3000,
    ]
    options = [
        "",
        "",
        "",
        ";pad=W:1:1",
        ";pad=W:1",
        ";align=C:0",
        ";strides=H:4",
        ";fill=nan",
        ";fill=1j",
        ";texel=3",
    ]
    dtypes = ["float32", "float32", "float32", "bool", "int8", "", "?"]
    extents = [0, 1, -1, 2.5, True, None, "2", [], 1 << 62, 1 << 99]
    for _ in range(700):
        text = f"{rng.choice(layouts)};dtype={rng.choice(dtypes)}{rng.choice(options)}"
        sizes = {"H": 2, "W": 3, "C": 4} | {
            rng.choice("HWCh?"): rng.choice(extents) for _ in range(rng.randrange(2))
        }
        file = io.BytesIO(recording({"x": {"format": text, "sizes": sizes}}))
        try:
            [job] = _jobs(safetensors.read(file).tensors, FileRequest(rs.Format("CHW")), KINDS[".npy"])
        except rs.Error:
            continue
        assert job.change.src.nbytes(job.change.sizes) == 96
        planned += 1
    assert planned > 5
