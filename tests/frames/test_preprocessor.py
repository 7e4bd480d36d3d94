"""Hugging Face's own Pillow processors are the oracle."""

import copy
import json
import pickle
import random
import sys

import numpy as np
import pytest
from PIL import Image
from skimage import data

import restride as rs
from restride._frames.processors.config import MODEL_TYPES
from tests.frames.reference import Picture
from tests.frames.test_resizing import current_pillow, noise
from tests.support import oracle
from tests.support.backends import need, unavailable
from tests.support.processes import in_new_process
from tests.support.seeds import for_seeds

VIT = {"image_processor_type": "ViTImageProcessor", "size": 12}
SIZES = [
    20, [18, 31], {"height": 33, "width": 16}, {"shortest_edge": 24},
    {"shortest_edge": 21, "longest_edge": 30}, {"max_height": 40, "max_width": 25},
]  # fmt: skip
COMMON = {
    "size": SIZES, "default_to_square": [True, False], "do_resize": [True, True, False, None],
    "resample": [*range(6), None],
    "do_center_crop": [True, False], "crop_size": [15, [9, 40], {"height": 27, "width": 14}],
    "do_rescale": [True, True, False], "rescale_factor": [1 / 127.5], "do_normalize": [True, True, False],
    "image_mean": [0.3, [0.1, 0.2, 0.3]], "image_std": [0.4, [0.5, 0.6, 0.7]],
    "do_pad": [True, True, False, None], "pad_size": [{"height": 301, "width": 400}], "do_convert_rgb": [True, False],
}  # fmt: skip
OWN = {
    "ConvNext": {"size": [20, {"shortest_edge": 31}, 384], "crop_pct": [0.9, 1.0, 1.2]},
    "CLIP": {"use_square_size": [True, False]},
    "Detr": {"max_size": [28, None], "pad_and_return_pixel_mask": [True, False], "format": ["coco_panoptic"]},
    "Qwen2VL": {
        "size": [{"shortest_edge": 900, "longest_edge": 2000}], "min_pixels": [64, 1500], "max_pixels": [1800, 9000],
        "patch_size": [14, 4], "merge_size": [1, 2], "temporal_patch_size": [1, 2],
    },
}  # fmt: skip


def by_transformers(config, images):
    name = config["image_processor_type"] + "Pil"
    return getattr(need("transformers"), name).from_dict(copy.deepcopy(config))(images, return_tensors="np")


def assert_like(ours, theirs, get=np.asarray):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        actual = get(ours[name])
        assert (actual.shape, actual.dtype) == (
            expected.shape,
            np.float32 if name == "pixel_values" else np.int64,
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=3e-7 * (abs(expected).max() > 10))


@current_pillow
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_default_settings_on_a_photograph(backend, family):
    config, pixels = {"image_processor_type": f"{family}ImageProcessor"}, data.chelsea()
    if backend.compiles_slowly:
        config |= {"Detr": {"size": 60}, "Qwen2VL": {"max_pixels": 9000}}.get(family, {})
    assert_like(rs.preprocessor(config)(backend.put(pixels)), by_transformers(config, pixels), backend.get)


@current_pillow
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_random_settings(family):
    compared = []

    def check(seed):
        draw = random.Random(seed)
        choices = COMMON | OWN.get(family, {})
        config = {
            name: draw.choice(values)
            for name, values in choices.items()
            if draw.random() < 0.5 or name == "size"
        }
        config["image_processor_type"] = f"{family}ImageProcessor"
        shapes = draw.choices([(56, 84), (61, 23), (9, 14), (40, 40), (24, 37)], k=draw.choice([1, 1, 3]))
        images = [Image.fromarray(noise(seed, *shape, 3)) for shape in shapes]
        try:
            expected = by_transformers(config, images)
        except (ValueError, TypeError, AttributeError):
            return
        assert_like(rs.preprocessor(config)(images), expected)
        compared.append(seed)

    for_seeds(50, family, check)
    assert len(compared) > 15


@current_pillow
def test_transparency_is_laid_over_white_by_processors_that_convert(backend):
    config = {"image_processor_type": "SiglipImageProcessor", "do_resize": False}
    levels, alphas = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    pixels = np.dstack([levels, levels[:, ::-1], levels, alphas])
    assert_like(rs.preprocessor(config)(backend.put(pixels)), by_transformers(config, pixels), backend.get)
    keyed = Image.fromarray(pixels[..., :3]).quantize()
    keyed.info["transparency"] = 3
    for image in (
        keyed,
        Image.fromarray(pixels),
        Image.fromarray(pixels).quantize(),
        Image.fromarray(pixels).convert("LA"),
    ):
        assert_like(rs.preprocessor(config)(image), by_transformers(config, image))


@current_pillow
def test_a_model_of_grey_pictures_gets_one_channel():
    config, image = VIT | {"image_mean": [0.4], "image_std": [0.2]}, Image.fromarray(noise(0, 20, 30))
    assert_like(rs.preprocessor(config)(image), by_transformers(config, image))


@current_pillow
@pytest.mark.usefixtures("_affordable_kernels")
@pytest.mark.parametrize(
    "config",
    [
        {"image_processor_type": "DetrImageProcessor", "size": 20},
        {"image_processor_type": "Qwen2VLImageProcessor"},
    ],
)
def test_all_outputs_go_to_the_device(backend, config):
    images = [noise(0, 50, 70, 3), noise(1, 90, 30, 3)]
    assert_like(
        rs.preprocessor(config, device=backend.name)(images), by_transformers(config, images), backend.get
    )


@current_pillow
@pytest.mark.slow
def test_a_pretrained_classifier_gives_the_same_logits():
    torch, transformers = need("torch"), need("transformers")
    try:
        folder = need("huggingface_hub").snapshot_download(
            "microsoft/resnet-50", allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        unavailable("network", f"the model cannot be downloaded: {error}")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    images = [Image.fromarray(each) for each in (data.coffee(), data.chelsea())]
    theirs = transformers.ConvNextImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        logits = model(torch.from_numpy(rs.preprocessor(folder)(images)["pixel_values"])).logits
        np.testing.assert_allclose(logits, model(**theirs).logits, atol=1e-4)
    assert model.config.id2label[int(logits[0].argmax())] == "espresso"


def test_all_outputs_are_of_the_sources_library():
    torch, jax, process = (
        need("torch"),
        need("jax"),
        rs.preprocessor({"image_processor_type": "DetrImageProcessor", "size": 9}),
    )
    assert process(torch.zeros(5, 5, 3, dtype=torch.uint8))["pixel_mask"].dtype == torch.int64
    assert isinstance(process(jax.numpy.zeros((5, 5, 3), "uint8"))["pixel_mask"], jax.Array)


def test_frames_layouts_and_dtypes(cpu):
    frame, process = (
        Picture.random(0, "nv12", 40, 30).on(cpu),
        pickle.loads(pickle.dumps(rs.preprocessor(VIT))),
    )
    planes = process(rs.from_frame(frame, "HWC", dtype="uint8"))["pixel_values"]
    expected = rs.convert(planes, "NCHW", "NHWC4c", dtype="float16")
    oracle.assert_same(process(frame, "NHWC4c", dtype="float16")["pixel_values"], expected)
    oracle.assert_same(rs.preprocessor(VIT, "NHWC4c", dtype="float16")(frame)["pixel_values"], expected)


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor_config.json": VIT},
        {"preprocessor_config.json": {"feature_extractor_type": "ViTFeatureExtractor", "size": 12}},
        {
            "preprocessor_config.json": VIT
            | {"image_processor_type": "ViTImageProcessorFast", "crop_size": None}
        },
        {"preprocessor_config.json": {"size": 12}, "config.json": {"model_type": "swin"}},
        {"processor_config.json": {"image_processor": VIT}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_old_and_new_folders(tmp_path, files, encoding):
    for name, settings in files.items():
        (tmp_path / name).write_text(json.dumps(settings), encoding)
    expected = rs.preprocessor(VIT)(noise(0, 20, 30, 3))["pixel_values"]
    for given in (tmp_path, str(tmp_path / next(iter(files)))):
        oracle.assert_same(rs.preprocessor(given)(noise(0, 20, 30, 3))["pixel_values"], expected)


def test_model_types_have_the_processors_that_transformers_gives_them():
    known = need("transformers.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    for family, model_types in MODEL_TYPES.items():
        assert {known[each]["pil"] for each in model_types} == {f"{family}ImageProcessorPil"}


def preprocess_alone():
    rs.preprocessor(VIT)(noise(0, 5, 5, 3))
    assert "transformers" not in sys.modules


def test_transformers_is_not_imported():
    in_new_process(preprocess_alone)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "SamImageProcessor"}, "unknown processor 'SamImageProcessor'"),
        ({"size": 224}, "name no image_processor_type"),
        (VIT | {"do_flip_channel_order": True}, "setting do_flip_channel_order"),
        (VIT | {"crop_pct": 0.9}, "setting crop_pct"),
        (VIT | {"resample": 9}, "resample is 9"),
        (VIT | {"size": {"longest_edge": 9}}, "setting size"),
        (VIT | {"size": -3}, "size.height is -3"),
        (VIT | {"do_center_crop": True}, "crop_size is None"),
        (VIT | {"do_resize": "no"}, "true or false"),
        (VIT | {"image_std": [1, 2]}, "one number or three"),
        (VIT | {"data_format": "channels_last"}, "give dst"),
        ("google/vit-base-patch16-224", "give a local folder"),
        (__file__, "not JSON"),
        (7, "not int"),
    ],
)
def test_bad_settings_are_refused_by_name(config, message):
    with pytest.raises(rs.Error, match=message):
        rs.preprocessor(config)


@pytest.mark.parametrize(
    ("config", "images", "message"),
    [
        (VIT, np.zeros((4, 4, 3), "f4"), "pictures of 8 bits"),
        (VIT | {"do_resize": False}, [noise(0, 4, 4), noise(0, 5, 4)], "one at a time"),
        (VIT | {"do_pad": True, "pad_size": 5}, noise(0, 4, 4), "pad_size is 5 x 5"),
        (
            {"image_processor_type": "Qwen2VLImageProcessor", "do_resize": False},
            noise(0, 28, 30),
            "multiples of 28",
        ),
        ({"image_processor_type": "Qwen2VLImageProcessor"}, noise(0, 1, 300), "at most 200 times"),
    ],
)
def test_pictures_that_a_processor_cannot_take(config, images, message):
    with pytest.raises(rs.Error, match=message):
        rs.preprocessor(config)(images)
