"""`restride quantize`, `dequantize` and `info`, and `repack` between families of schemes."""

import re
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.support.oracle import assert_same, numpy_dtype
from tests.weights import formats
from tests.weights.checkpoints import (
    NAMES,
    float_model,
    read_json,
    read_settings,
    read_tensors,
    write_folder,
    write_json,
    write_model,
)
from tests.weights.reference import assert_tensors

MODEL, LAST = float_model(), NAMES[-1]
OTHERS = {name: values for name, values in MODEL.items() if name.removesuffix(".weight") not in NAMES}
SKIPPED = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate"]
USUAL = ["fp8_block", "ct_int4", "mlx4", "awq", "nvfp4_modelopt", "q5_1"]
RARER = [
    "fp8_tensor", "fp8_channel", "fp8_block_ct", "mxfp4_ct", "mxfp8", "nvfp4_ct", "mlx8", "gptq", "gptq_v2",
    "matmulnbits", "q4_0", "q4_1", "q5_0", "q8_0", "mxfp4_gguf",
]  # fmt: skip


def named(layer, tensors):
    return {f"{layer}.{key}": values for key, values in tensors.items()}


def change_settings(folder="in", **changes):
    config = read_json(f"{folder}/config.json")
    write_json(
        f"{folder}/config.json", config | {"quantization_config": config["quantization_config"] | changes}
    )


@pytest.fixture
def quantised(run):
    """Leaves the model in `in`, quantised by the command, and with some tensors changed."""

    def write(options, changes=None):
        write_folder(MODEL, folder="floats", dtype="bfloat16")
        run(f"quantize floats first --to {options} -q")
        tensors = read_tensors("first") | (changes or {})
        write_folder(
            {name: each for name, each in tensors.items() if each is not None},
            **read_json("first/config.json"),
        )

    return write


@pytest.mark.parametrize("scheme", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in RARER)])
def test_there_and_back(run, scheme):
    write_folder(MODEL, dtype="bfloat16")
    report = run(f"quantize in out --to {scheme}")
    layers = {name: rs.weights.quantize(MODEL[f"{name}.weight"], scheme) for name in NAMES}
    expected = OTHERS | {key: values for name in NAMES for key, values in named(name, layers[name]).items()}
    assert_tensors(read_tensors(), expected)
    assert f"4 layers to {scheme}; wrote {sum(each.nbytes for each in expected.values()):,} bytes" in report
    assert ("No other library loads" in report) == (read_settings().get("quant_method") == "restride")
    assert re.search(f"Scheme: {scheme}.*, for 4 layers", run("info out"))

    run("dequantize out back")
    plain = {
        f"{name}.weight": rs.weights.dequantize(layers[name], scheme, dtype="bfloat16", k=128)
        for name in NAMES
    }
    assert_tensors(read_tensors("back"), OTHERS | plain)
    assert read_json("back/config.json") == read_json("in/config.json")
    assert not Path("back/hf_quant_config.json").exists()
    errors = {
        name: np.linalg.norm(values.astype("f8") - MODEL[name].astype("f8"))
        / np.linalg.norm(MODEL[name].astype("f8"))
        for name, values in plain.items()
    }
    worst = max(errors, key=errors.get)
    assert report.splitlines()[1].split() == [worst.removesuffix(".weight"), f"{errors[worst]:.2%}"]


def test_the_configuration_tells_of_the_options_and_of_what_stays(run):
    write_folder(MODEL)
    run(f"quantize in out --to ct_int4 --group 32 --asymmetric --exclude '{LAST}.*'")
    assert read_settings()["ignore"] == [*SKIPPED, LAST, r"re:.*\.(gate|router)$"]
    assert (
        read_settings()["config_groups"]["group_0"]["weights"].items()
        >= {"group_size": 32, "symmetric": False}.items()
    )
    assert_same(read_tensors()[f"{LAST}.weight"], MODEL[f"{LAST}.weight"])


def test_plain_layers_of_a_model_with_parts_are_also_listed_by_their_endings(run):
    write_folder(MODEL | {"projector.linear_1.weight": MODEL[f"{LAST}.weight"]}, vision_config={})
    run(f"quantize in out --to ct_int4 --exclude '{LAST}.*' -q")
    patterns = [each.removeprefix("re:") for each in read_settings()["ignore"] if each.startswith("re:")]
    renamed = [f"model.{name.removeprefix('model.')}" for name in ("projector.linear_1", *NAMES)]
    matches = [name for name in renamed if any(re.match(pattern, name) for pattern in patterns)]
    assert matches == ["model.projector.linear_1", LAST]


def test_a_head_that_has_no_tensor_is_ignored_under_any_name(run):
    write_folder({name: each for name, each in MODEL.items() if name != "lm_head.weight"})
    run("quantize in out --to fp8_channel -q")
    patterns = [each.removeprefix("re:") for each in read_settings()["ignore"] if each.startswith("re:")]
    kept = ["proj_out", "cls.predictions.decoder", "head.fc2", "model.layers.0.mlp.router"]
    assert [name for name in (*kept, *NAMES) if any(re.match(each, name) for each in patterns)] == kept


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("quantize in out --to nvfp4_ct", True),
        ("quantize in out --to ct_int4 --asymmetric", True),
        ("quantize in out --to nvfp4_ct --exclude *experts*", False),
        ("quantize in out --to fp8_channel", False),
        ("repack mx out --to nvfp4_ct", True),
    ],
)
def test_experts_that_transformers_would_misread_are_warned_of(run, line, warns):
    write_folder(MODEL | {"model.layers.0.mlp.experts.0.up_proj.weight": MODEL[f"{LAST}.weight"]})
    run("quantize in mx --to mxfp4_ct -q")
    status, _, complaint = run.run(f"{line} -q")
    assert (status, "misreads or refuses experts" in complaint) == (0, warns)


def test_a_stack_that_stays_is_named(run):
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    write_folder(MODEL | {name: np.stack([MODEL[f"{LAST}.weight"]] * 2)})
    assert f"stay floats: {name}" in run("quantize in out --to mlx4")


def test_the_later_modules_of_a_sentence_transformer_come_along(run):
    write_folder(MODEL)
    for folder in ("2_Dense", "original"):
        write_folder(OTHERS, folder=f"in/{folder}", shards=1)
    run("quantize in out --to fp8_channel -q")
    assert [path.parent.name for path in Path("out").glob("*/model.safetensors")] == ["2_Dense"]


def test_a_setting_that_only_shares_its_name_with_mlxs_stays(run):
    write_folder(MODEL, quantization="none")
    run("convert in out --dtype float16 -q")
    assert read_json("out/config.json")["quantization"] == "none"


def test_gptqmodel_is_told_of_the_layers_that_stay(run):
    write_folder(MODEL)
    run(f"quantize in out --to gptq --exclude '*.{LAST.rpartition('.')[2]}.*' -q")
    run("repack out awq --to awq")
    for folder in ("out", "awq"):
        assert f"-:^{re.escape(LAST)}$" in read_settings(folder)["dynamic"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["nvfp4_modelopt", "ct_int4"])
def test_a_gpu_writes_the_same_files(run, gpu, scheme):
    write_folder(MODEL, dtype="bfloat16")
    other = {"nvfp4_modelopt": "nvfp4_gguf", "ct_int4": "q4_0"}[scheme]
    for device in ("cpu", gpu.name):
        run(f"quantize in {device}-1 --to {scheme} --device {device}")
        run(f"repack {device}-1 {device}-2 --to {other} --device {device}")
        run(f"dequantize {device}-2 {device}-3 --device {device}")
    for stage in "123":
        assert_tensors(read_tensors(f"{gpu.name}-{stage}"), read_tensors(f"cpu-{stage}"))


def test_layers_that_engines_fuse_share_nvfp4s_global_scale(run):
    w = MODEL[f"{LAST}.weight"]
    weights = {
        f"model.layers.0.self_attn.{name}_proj": (w * size).astype(w.dtype)
        for size, name in enumerate("qkvo", 1)
    }
    write_folder({f"{name}.weight": values for name, values in weights.items()})
    run("quantize in out --to nvfp4_modelopt -q")
    *fused, alone = weights
    together = rs.weights.quantize(np.concatenate([weights[name] for name in fused]), "nvfp4_modelopt")
    expected = named(alone, rs.weights.quantize(weights[alone], "nvfp4_modelopt"))
    for index, name in enumerate(fused):
        expected |= named(
            name, {key: np.split(each, 3)[index] if each.ndim else each for key, each in together.items()}
        )
    assert_tensors(read_tensors(), expected)


def test_the_experts_of_gpt_oss(run):
    name = "model.layers.0.mlp.experts.down_proj"
    stack = np.stack([MODEL[f"{each}.weight"].T for each in NAMES]).copy()
    others = MODEL | {f"{name}_bias": np.ones((4, 16), np.float32)}
    write_folder(others | {name: stack}, model_type="gpt_oss", dtype="bfloat16")
    run("quantize in out --to mxfp4")
    tensors = rs.weights.quantize(stack.transpose(0, 2, 1), "mxfp4")
    assert_tensors(read_tensors(), others | {f"{name}_{key}": values for key, values in tensors.items()})
    assert "No other library loads" in run("repack out ct --to mxfp4_ct")
    for folder in ("out", "ct"):
        run(f"dequantize {folder} {folder}-plain")
        values = rs.weights.dequantize(tensors, "mxfp4", dtype="bfloat16").transpose(0, 2, 1)
        assert_tensors(read_tensors(f"{folder}-plain"), others | {name: values})
    assert f"stay floats: {name}" in run("quantize in dense --to ct_int4")


def with_value(value):
    w = MODEL[f"{LAST}.weight"].copy()
    w[3, 5] = value
    return {f"{LAST}.weight": w}


@pytest.mark.parametrize(
    ("changes", "config", "options", "message"),
    [
        (with_value(np.nan), {}, "ct_int4", f"{LAST}.weight has a NaN"),
        (with_value(1e9), {}, "q5_1", f"{LAST}.weight is too large for q5_1"),
        (float_model(k=192), {}, "ct_int4", "into groups of 128; give --group 64"),
        (float_model(k=192), {}, "fp8_block", "transformers would take its blocks of 128 for 96"),
        ({f"{LAST}.weight_scale": np.ones(3)}, {}, "ct_int4", "whose name a new tensor would need"),
        ({}, {}, "q4_k", "reads q4_k, but does not quantise to it"),
        ({}, {}, "int3", "unknown scheme 'int3'"),
        ({}, {}, "mxfp4", "use mxfp4_ct"),
        ({}, {}, "gptq --asymmetric", "use gptq_v2"),
        ({}, {}, "mxfp8 --asymmetric", "always symmetric"),
        ({}, {}, "awq --exclude '*.dwon_proj.*'", "no tensor matches '*.dwon_proj.*'"),
        ({}, {}, "awq --exclude '*_proj.*'", "no linear layer"),
        ({}, {"model_type": "gpt2"}, "awq", "keeps its weights transposed"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "awq", "a quantization_config already"),
    ],
)  # fmt: skip
def test_what_cannot_be_quantised(refusal, changes, config, options, message):
    write_folder(MODEL | changes, **config)
    assert message in refusal(f"quantize in out --to {options}")


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        (None, "", f"{LAST}.weight_scale_inv is missing"),
        (np.ones((2, 1), "f4"), "", f"{LAST}.weight_scale_inv has shape (2, 1)"),
        (np.full((1, 1), np.nan, "f4"), "", f"{LAST}.weight_scale_inv gives weights that are NaN"),
        (
            np.full((1, 1), 1e4, "f4"),
            "--dtype float16",
            f"{LAST}.weight_scale_inv gives weights that float16 cannot",
        ),
        (np.ones((1, 1), "f4"), "--dtype int8", "floats of 16 bits or more"),
    ],
)
def test_what_cannot_be_dequantised(quantised, refusal, scales, options, message):
    quantised("fp8_block", {f"{LAST}.weight_scale_inv": scales})
    assert message in refusal(f"dequantize in out {options}")


def test_dequantize_advises_only_its_own_options(quantised, refusal):
    quantised("fp8_block", {"model.norm.weight": np.full(8, 1e6, "f4")})
    assert (
        refusal("dequantize in out --dtype float16").strip().endswith("at most 65504; give a wider --dtype")
    )


@pytest.mark.parametrize(
    ("src", "key", "place", "value", "dst"),
    [
        ("ct_int4", "weight_scale", -1, np.nan, "awq"),
        ("gptq", "scales", -1, -np.inf, "awq"),
        ("fp8_block", "weight", -1, np.nan, "fp8_block_ct"),
        ("mxfp4_ct", "weight_scale", -1, 255, "mxfp4_mlx"),
        ("q4_0", "blocks", 19, 0x7F, "mlx4"),
    ],
)
def test_repack_refuses_a_nan(run, refusal, src, key, place, value, dst):
    write_folder(float_model("float16"), folder="floats")
    run(f"quantize floats first --to {src} -q")
    tensors = {name: each.copy() for name, each in read_tensors("first").items()}
    tensors[f"{LAST}.{key}"].flat[place] = value
    write_folder(tensors, **read_json("first/config.json"))
    assert f"{LAST}.{key} holds a NaN" in refusal(f"repack in out --to {dst}")


def test_an_activation_order_needs_its_tensor(run, quantised, refusal):
    quantised("gptq --group 32", {f"{LAST}.g_idx": None})
    change_settings(desc_act=True)
    for line in ("dequantize in out", "repack in out --to gptq_v2"):
        assert f"{LAST}.g_idx is missing" in refusal(line)
    change_settings(dynamic={"+:.*up_proj": {"bits": 4}})
    assert f"{LAST}.g_idx is missing" in refusal("dequantize in out")
    change_settings(static_groups=True)
    assert "Dequantised 4 layers" in run("dequantize in out")


def test_a_shard_without_the_others_is_no_model(refusal):
    write_folder(MODEL, shards=1)
    Path("in/model.safetensors").rename("in/model-00001-of-00002.safetensors")
    assert "is one of several shards" in refusal("quantize in out --to ct_int4")


def test_paths_that_are_easily_mistaken(refusal):
    write_folder(MODEL, folder="repository/snapshots/abc")
    assert "folders in its snapshots" in refusal("info repository")
    assert "a folder's name" in refusal("convert repository/snapshots/abc out.safetensors --dtype float16")
    assert "no such file or folder" in refusal("convert elsewhere out --dtype float16")


def test_a_truncated_shard_is_refused_by_every_command(refusal):
    write_model("gptq")
    shard = next(Path("in").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    for line in (
        "quantize in out --to awq",
        "dequantize in out",
        "convert in out --dtype float32",
        "info in",
    ):
        assert re.search(f"{shard.name}.*truncated.* within '.+'", refusal(line))


def test_a_dtype_is_for_all_floats(run, quantised):
    quantised("fp8_block")
    run("dequantize in out --dtype float32")
    assert {each.dtype.name for each in read_tensors().values()} == {"float32", "int64"}
    assert read_json("out/config.json") == {"model_type": "llama", "dtype": "float32"}


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("ct_int4", {"transform_config": {"config_groups": {"u": {}}}}, "the setting 'transform_config'"),
        ("ct_int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "the setting 'sparsity_config'"),
        ("ct_int4", {"config_groups": {"g": {"weights": {"num_bits": 8, "type": "int"}}}}, "num_bits 8"),
        ("ct_int4", {"config_groups": {"g": {"weights": {"actorder": "group"}}}}, "actorder 'group'"),
        ("ct_int4", {"config_groups": ["g"]}, "config_groups ['g']"),
        ("fp8_block", {"weight_block_size": [64, 64]}, "weight_block_size [64, 64]"),
        ("nvfp4_modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ("mlx4", {"bits": 6}, "bits 6"),
        ("mlx4", {"bits": 8}, "groups of 32, but the configuration says 64"),
    ],
)
def test_settings_that_are_not_understood(run, quantised, refusal, scheme, settings, message):
    quantised(scheme)
    change_settings(**settings)
    assert message in refusal("dequantize in out")
    assert f"{LAST}.weight" in run("info in")


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("nf4_double", {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("fp8_tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("q6_k", {"quant_method": "restride", "scheme": "q6_k"}),
    ],
)
def test_checkpoints_that_are_only_read(run, case, settings):
    more = {f"{LAST}.input_scale": np.ones((), "f4")} if case == "fp8_tensor" else {}
    write_folder(OTHERS | named(LAST, formats.tensors_of(case)) | more, quantization_config=settings)
    assert ("does not quantise its activations" in run("dequantize in out")) == bool(more)
    np.testing.assert_array_equal((tensors := read_tensors()).pop(f"{LAST}.weight"), formats.values_of(case))
    assert_tensors(tensors, OTHERS)


def test_layers_of_mlx_with_settings_of_their_own(run, refusal):
    layers = {"model.embed_tokens": "mlx4", LAST: "mlx8"}
    tensors = {
        key: each
        for name, case in layers.items()
        for key, each in named(name, formats.tensors_of(case)).items()
    }
    write_folder(tensors, quantization={"group_size": 64, "bits": 4, LAST: {"group_size": 64, "bits": 8}})
    assert "from mlx4 and mlx8" in run("dequantize in out")
    for name, case in layers.items():
        np.testing.assert_array_equal(read_tensors()[f"{name}.weight"], formats.values_of(case))
    assert f"{LAST}.weight has 8-bit codes" in refusal("repack in other --to mlx4")


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        ("ct_int4", "awq"),
        ("fp8_block", "fp8_block_ct"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                ("ct_int4 --asymmetric", "gptq_v2"), ("ct_int4 --asymmetric", "mlx4"), ("ct_int4", "q4_0"),
                ("gptq --group -1", "ct_int4"), ("awq --asymmetric", "matmulnbits"), ("q4_0", "mlx4"),
                ("mxfp4_ct", "mxfp4_mlx"), ("mxfp4_ct", "mxfp4"), ("mxfp4_ct", "mxfp8"), ("mxfp4_gguf", "nvfp4_ct"),
                ("nvfp4_modelopt", "nvfp4_gguf"), ("fp8_block_ct", "fp8_block"), ("fp8_tensor", "fp8_channel"),
            ]
        ),
    ],
)  # fmt: skip
def test_repacking_changes_no_value(run, quantised, src, dst):
    quantised(src)
    run(f"repack in out --to {dst}")
    assert f"Scheme: {dst}" in run("info out")
    for folder in ("in", "out"):
        run(f"dequantize {folder} {folder}-plain --dtype float32")
    for name, values in read_tensors("in-plain").items():
        np.testing.assert_array_equal(read_tensors("out-plain")[name], values)


def test_repacking_says_what_would_be_lost(quantised, refusal):
    quantised("mlx4")
    assert "_proj.biases would be lost in ct_int4" in refusal("repack in out --to ct_int4")
    assert "nothing can be repacked to nf4" in refusal("repack in out --to nf4")


def test_a_scale_that_the_target_would_round_leaves_no_output(quantised, refusal):
    quantised("ct_int4", {f"{LAST}.weight_scale": np.full((16, 1), 1e-20, numpy_dtype("bfloat16"))})
    assert f"{LAST}.weight_scale gives values in group 0" in refusal("repack in out --to q4_0")


def test_the_scales_of_activations_are_carried_over_or_refused(run, quantised, refusal):
    quantised("nvfp4_modelopt", {f"{name}.input_scale": np.array(0.25, "f4") for name in NAMES})
    run("repack in out --to nvfp4_ct")
    assert read_tensors()[f"{LAST}.input_global_scale"].tolist() == [4]
    assert read_settings()["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"
    run("repack out back --to nvfp4_modelopt")
    assert_same(read_tensors("back")[f"{LAST}.input_scale"], np.array(0.25, "f4"))
    assert "input_scale' tells how activations are quantised" in refusal("repack in other --to nvfp4_gguf")
    change_settings(kv_cache_scheme={"num_bits": 8})
    assert "the setting kv_cache_scheme" in refusal("repack in other --to nvfp4_ct")


def test_info_lists_tensors(run):
    write_folder(MODEL, shards=1)
    for path in ("in", "in/model.safetensors"):
        assert re.search(rf"{LAST}.weight +bfloat16 +\(16, 128\) +4,096", report := run(f"info {path}"))
        assert f"{len(MODEL)} tensors, {sum(each.nbytes for each in MODEL.values()):,} bytes" in report
    assert "Scheme: none" in run("info in")
    assert "no such file or folder" in run.refuses("info elsewhere")


def test_fused_layers_that_are_too_small_for_nvfp4_ct(refusal):
    small = np.full((16, 64), 1e-3, "float16")
    write_folder({f"model.layers.0.mlp.{name}.weight": small for name in ("gate_proj", "up_proj")}, shards=1)
    assert "_proj.weight is too small for nvfp4_ct" in refusal("quantize in out --to nvfp4_ct")
