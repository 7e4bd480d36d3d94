"""`restride explain`, `show`, `identify`, `formats` and `devices`."""

import itertools
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import restride as rs
from restride._format.drawing.picture import draw
from restride._format.formats import storage_of
from restride._format.presets import PRESETS
from restride._inspect.facts import offset_formula
from tests.cli.samples import counting, nchw4c, noise, packed
from tests.inspect import presets_page

SIZES = {"N": 2, "C": 11, "H": 2, "W": 3}
FORMATS = [
    "NHWC",
    "CNHW4c",
    "NHWC8c",
    "C4cNHW2n",
    "NH|CW4c",
    "NC 2c@1 4c@2 HW",
    "NCHW3c; pad=W:1:2,C:2:0",
    "NCHW; align=H:16,C:64",
    "NHWC; strides=H:4000",
]


def indices():
    return (dict(zip(SIZES, index, strict=True)) for index in itertools.product(*map(range, SIZES.values())))


def svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind("{*}text")]


@pytest.mark.parametrize("dtype", ["float16", "int4"])
@pytest.mark.parametrize("text", FORMATS)
def test_the_formula_gives_every_offset(text, dtype):
    fmt = rs.Format(text, dtype)
    formula = offset_formula(storage_of(fmt), SIZES)
    for index in indices():
        assert eval(formula, {axis.lower(): i for axis, i in index.items()}) == fmt.offset(index, SIZES)


@pytest.mark.parametrize(("width", "dtype"), [(20, "float16"), (80, "int4"), (300, "float16")])
@pytest.mark.parametrize("text", FORMATS)
def test_the_picture_has_every_element_at_its_offset(text, width, dtype):
    fmt = rs.Format(text, dtype)
    rows = draw(storage_of(fmt), text, SIZES, width=width, max_rows=1000).rows
    drawn = [(cell.label, row.offset + i) for row in rows for i, cell in enumerate(row.cells) if cell.label]
    expected = [(",".join(map(str, index.values())), fmt.offset(index, SIZES)) for index in indices()]
    assert sorted(drawn) == sorted(expected)


def test_explain(restride):
    said = restride("explain NCHW mnn.NC4HW4 --size 2x6x5x7 --dtype float16")
    assert (
        "to        CNHW4c; dtype=float16\n"
        "  shape   (2, 2, 5, 7, 4)\n"
        "  bytes   1,120\n"
        "  padding 25.0% (140 of 560 elements)\n"
        "  offset  (c//4)*280 + n*140 + h*28 + w*4 + c%4\n"
    ) in said
    plan = rs.plan(np.zeros((2, 6, 5, 7), "float32"), "NCHW", "mnn.NC4HW4", dtype="float16")
    assert plan.explain().splitlines()[-1] in said
    assert plan.source not in said
    assert plan.source in restride("explain NCHW mnn.NC4HW4 --size 2x6x5x7 --dtype float16 --source")


def test_explains_a_tensor_too_large_to_allocate(restride):
    assert "4,000,000,000,000" in restride("explain RC CR --size R=1000000,C=1000000")


@pytest.mark.usefixtures("opencl")
def test_explains_a_devices_kernel(restride):
    assert "write_imagef" in restride(
        "explain HWC mnn.image --size 8,8,3 --dtype half --device opencl --source"
    )


def test_show_in_the_terminal(restride):
    assert [line.rstrip() for line in restride("show WC4c --size C=3,W=2").splitlines()] == [
        "WC4c at C=3, W=2",
        "Each cell holds its index (C,W), each row starts with its offset. Padding: 25.0% (2 of 8 elements)",
        "",
        "0  0,0  1,0  2,0   .   0,1  1,1  2,1   .",
        "",
        "   c=0  c=1  c=2  . padding",
    ]


def test_show_colours_a_terminal_by_the_chosen_axis(restride, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    cells = re.findall(r"\x1b\[([\d;]+)m (\d),(\d) ", restride("show HW --size H=2,W=3 --color-by w"))
    assert len(cells) == 6
    assert len({(colour, w) for colour, _, w in cells}) == len({colour for colour, _, _ in cells}) == 3


def test_show_draws_only_the_start_of_a_huge_tensor(restride):
    said = restride("show NCHW4c --size N=1000000,C=1000,H=1000,W=1000 --rows 3")
    assert "... and 999,999,999,999,988 more elements" in said


def test_show_keeps_a_tensors_name_as_text(restride):
    name = '</text><script>alert("[red]&")</script>\x1b\n'
    save_file({name: counting(2, 3), "bias": counting(2)}, "a.safetensors")
    restride("convert a.safetensors a.safetensors --from NC --to NC4c")
    restride("show a.safetensors --svg 'é b.SVG'")
    title = r'</text><script>alert("[red]&")</script>\x1b\n: NC4c; dtype=float32 at N=2, C=3'
    texts = svg_texts(Path("é b.SVG").read_text(encoding="utf-8"))
    assert texts[0] == restride("show a.safetensors").splitlines()[0] == title
    assert texts[2:9] == ["0", "0,0", "0,1", "0,2", "1,0", "1,1", "1,2"]


@pytest.mark.parametrize("name", [*PRESETS, ""])
def test_a_notebook_can_draw_every_preset(name):
    assert svg_texts(rs.Format(name)._repr_svg_())[0].startswith(f"{rs.Format(name)} at")


def test_a_notebook_falls_back_to_text_if_small_sizes_do_not_suit():
    assert rs.Format("HW", "float32", strides={"H": 4})._repr_svg_() is None


@pytest.mark.parametrize("dump", ["layer3.out", "dump.npy"])
def test_identify(restride, dump):
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 7)).astype("float32")
    np.save("reference.npy", np.asfortranarray(x))
    bytes_of_engine = packed(x.astype("float16"), "NCHW", "CNHW", ("C", 4, 1), fill=99)
    bytes_of_engine.tofile("layer3.out")
    np.save("dump.npy", bytes_of_engine.astype(">f2"))
    _, line = restride(f"identify {dump} --like reference.npy --from NCHW").splitlines()
    assert re.fullmatch(
        r"CNHW4c; dtype=float16 +rounded to nearest, off by up to \S+ +mnn.NC4HW4 mnn.C4NHW4", line
    )


def test_identify_takes_a_picture_and_says_when_sizes_are_too_small_to_tell(restride):
    photo = noise(5, 7, 3)
    Image.fromarray(photo).save("photo.png")
    nchw4c(photo.transpose(2, 0, 1)[None].astype("float32")).tofile("dump.bin")
    said = restride("identify dump.bin --like photo.png")
    assert "tflite.PHWC4" in said
    assert "trt.CHW4" not in said, "TensorRT has no such format for float32"
    assert "mnn.image" in said
    assert "cannot tell them apart" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "identify x.bin --like x.npy --from NC",
            "no layout and dtype turn the reference (N=4, C=5; 20 values) into these 9 bytes",
        ),
        ("identify x.bin --like x.npy", "give it with --from"),
        ("identify y.bin --like x.npy --from NC", "cannot read 'y.bin'"),
        ("explain NCHW NHWC --size C=3", "--size N=...,H=...,W=..."),
        ("explain NC CN --size N=4611686018427387904,C=99", "too large to address"),
        ("show NCHW --size Q=3", "has no axis 'Q'"),
        ("show NCHW --color-by Q", "has no axis 'Q'"),
        ("show NCHW --svg x.npy", "must be .svg"),
        ("show mnn.depthwise --size I=2", "no layout for I > 1"),
        ("formats nonesuch", "no preset mentions 'nonesuch'"),
    ],
)
def test_refusals(restride, line, message):
    np.save("x.npy", counting(4, 5))
    Path("x.bin").write_bytes(b"something")
    assert message in restride.refuses(line)


def test_formats_lists_and_searches(restride):
    assert len(restride("formats").splitlines()) == 1 + len(PRESETS)
    found = [line.split()[0] for line in restride("formats tensorrt NCHW4C").splitlines()[1:]]
    assert found == ["trt.CHW4"]


def test_the_page_of_presets_is_current():
    is_current = presets_page.PAGE.read_text(encoding="utf-8") == presets_page.page()
    assert is_current, "docs/presets.md is stale; run `python -m tests.inspect.presets_page`"


def test_devices_lists_each_with_its_features_or_its_problem(restride):
    said = restride("devices")
    for device in rs.devices():
        assert re.search(rf"^{device.name} ", said, re.MULTILINE)
        assert " ".join((device.problem or ", ".join(device.features)).split()) in said


def test_version(restride):
    assert restride("--version") == f"restride {rs.__version__}\n"
