import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import restride as rs
from tests.frames.test_resizing import noise

DETR = {"image_processor_type": "DetrImageProcessor", "size": 16}


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "más").mkdir(parents=True)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(DETR))
    sideways = Image.Exif()
    sideways[0x112] = 6
    Image.fromarray(noise(0, 30, 50, 3)).save(tmp_path / "photos" / "cat.JPG", exif=sideways)
    Image.fromarray(noise(1, 20, 20)).save(tmp_path / "photos" / "más" / "cat.png")
    for other in ("notes.txt", "._cat.JPG"):
        (tmp_path / "photos" / other).write_text("no picture")
    return tmp_path / "photos"


def test_each_picture_gets_a_file_with_all_outputs(restride, photos):
    assert "2 pictures" in restride("preprocess photos inputs --config .")
    for name in ("cat.JPG", "más/cat.png"):
        with Image.open(photos / name) as image, np.load(f"inputs/{name}.npz") as written:
            np.testing.assert_equal(dict(written), rs.preprocessor(DETR)(ImageOps.exif_transpose(image)))


def test_one_picture_to_raw_bytes(restride, photos, backend):
    options = f"--to HWC --dtype float16 --as bin --device {backend.name}"
    restride(f"preprocess photos/más/cat.png . --config preprocessor_config.json {options}")
    expected = rs.preprocessor(DETR, "HWC", dtype="float16")(noise(1, 20, 20))["pixel_values"]
    assert (photos.parent / "cat.png.bin").read_bytes() == expected.tobytes()


def test_a_damaged_picture_is_named_and_the_others_are_written(restride, photos):
    (photos / "bad.png").write_bytes(b"\x89PNG")
    status, out, err = restride.run("preprocess photos inputs --config . --as npy")
    assert (status, "2 pictures" in out, "left out 1 picture" in err, "bad.png" in err) == (
        1,
        True,
        True,
        True,
    )
    assert np.load("inputs/cat.JPG.npy").shape == (1, 3, 26, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere inputs --config .", "nowhere"),
        ("photos inputs --config photos", "preprocessor_config.json"),
        ("photos inputs --config . --dtype float17", "float17"),
    ],
)
def test_a_refusal_makes_nothing(restride, photos, arguments, message):
    assert message in restride.refuses(f"preprocess {arguments}")
    assert not (photos.parent / "inputs").exists()
