"""Real loaders read the folders that the commands write, and compute what the dequantised model does."""

import numpy as np
import pytest

from tests.support.backends import need
from tests.weights.models import in_mlx, in_transformers, loaded, logits_of, write_random_model
from tests.weights.oracles import library

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def run(restride, capsys):
    """What the loaders print is no complaint of the command's."""
    library("compressed_tensors")

    def run(line):
        capsys.readouterr()
        return restride(line)

    return run


def quantised(run, steps, folder="in"):
    """Steps such as "gptq > awq" quantise and then repack. The result is also dequantised, into `plain`."""
    for number, options in enumerate(steps.split(">")):
        run(f"{'repack' if number else 'quantize'} {folder} out{number} --to {options} -q")
        folder = f"out{number}"
    run(f"dequantize {folder} plain -q")
    return folder


@pytest.mark.parametrize(
    ("model_type", "steps"),
    [
        *(
            ("llama", steps)
            for steps in (
                "ct_int4", "ct_int4 --asymmetric --group 32", "ct_int4 --group -1", "ct_int4 --exclude '*.0.mlp.*'",
                "fp8_tensor", "fp8_channel", "fp8_block", "fp8_block_ct", "mxfp4_ct", "mxfp8", "nvfp4_ct",
                "fp8_block_ct > fp8_block", "mxfp4_ct > nvfp4_ct", "nvfp4_modelopt > nvfp4_ct",
            )
        ),
        ("gpt_oss", "mxfp4"), ("mixtral", "ct_int4"), ("mixtral", "fp8_block"), ("opt", "fp8_channel"),
        ("mixtral", "mxfp4_ct"), ("phimoe", "fp8_channel"), ("biogpt", "fp8_channel"), ("biogpt", "ct_int4"),
        ("llava", "ct_int4"), ("llava", "fp8_channel --exclude 'language*.0.self_attn.*'"), ("llava", "fp8_block"),
    ],
)  # fmt: skip
def test_transformers(run, model_type, steps):
    write_random_model(model_type)
    logits = in_transformers(quantised(run, steps))
    np.testing.assert_array_equal(logits, in_transformers("plain"))
    assert 0 < abs(logits - in_transformers("in")).max() < 0.3


@pytest.mark.parametrize(
    ("model_type", "steps"),
    [
        *(("llama", steps) for steps in ("mlx4", "mlx8", "mxfp4_ct > mxfp4_mlx", "q4_0 > mlx4")),
        ("mixtral", "mlx4"),
    ],
)
def test_mlx(run, model_type, steps):
    write_random_model(model_type, "float32")
    np.testing.assert_allclose(in_mlx(quantised(run, steps)), in_transformers("plain"), atol=1e-3)


def test_a_folder_that_mlx_wrote(run):
    write_random_model(dtype="float32")
    library("mlx_lm").convert("in", "out", quantize=True)
    run("dequantize out plain -q")
    np.testing.assert_allclose(in_mlx("out"), in_transformers("plain"), atol=1e-5)


@pytest.mark.parametrize("is_double", [False, True])
def test_a_folder_that_bitsandbytes_wrote(run, is_double):
    write_random_model(dtype="float32")
    settings = need("transformers").BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_double
    )
    model = loaded("in", device_map="cpu", quantization_config=settings)
    model.save_pretrained("out")
    run("dequantize out plain -q")
    # Its kernel for the CPU computes in bfloat16.
    np.testing.assert_allclose(logits_of(model), in_transformers("plain"), atol=0.01)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_a_folder_that_compressed_tensors_wrote(run, preset):
    write_random_model()
    model, quantization = loaded("in"), library("compressed_tensors.quantization")
    settings = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for name, values in model.named_parameters():
        if name.endswith("_scale"):
            values.data.fill_(1 if "global" in name else 2**-6)
    compressor = library("compressed_tensors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("out")
    compressor.update_config("out")
    run("dequantize out plain -q")
    np.testing.assert_array_equal(in_transformers("out"), in_transformers("plain"))


def test_a_pretrained_model_still_knows_a_capital(run):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = need("huggingface_hub").snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded, and not every mirror has it: {error}")
    folder = quantised(run, "ct_int4 --group 32", folder)
    np.testing.assert_array_equal(logits_of(model := loaded(folder)), in_transformers("plain"))
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])
