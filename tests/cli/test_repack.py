"""`restride repack`."""

import contextlib
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import restride as rs
from restride._cli import output
from tests.cli.samples import link
from tests.weights.checkpoints import (
    INDEX,
    LAYERS,
    NAMES,
    SETTINGS,
    read_json,
    read_settings,
    read_tensors,
    snapshot,
    tensors_of,
    write_json,
    write_model,
)
from tests.weights.reference import Quantised, assert_tensors

SHARD = "model-00001-of-00003.safetensors"
LAST = NAMES[-1]
SYMMETRIC = {name: Quantised.random(seed=seed, zero_points=(8, 8)) for seed, name in enumerate(NAMES)}


@pytest.mark.parametrize("dst", SETTINGS)
@pytest.mark.parametrize("src", SETTINGS)
def test_between_any_two_schemes(run, src, dst):
    layers = SYMMETRIC if dst == "gptq" != src else LAYERS
    write_model(src, tensors_of(src, layers), **{"sym": True} if layers is SYMMETRIC and src != "awq" else {})
    before = snapshot()
    assert f"4 layers from {src} to {dst} and copied 2 tensors" in run(f"repack in out --to {dst}")
    assert_tensors(read_tensors(), tensors_of(dst, layers))
    assert read_settings() == SETTINGS[dst] | ({"sym": True} if layers is SYMMETRIC else {})
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))  # noqa: PTH208
    assert Path("out/tokenizer.json").read_text() == "tokens"
    with safe_open(f"out/{SHARD}", "numpy") as shard:
        assert shard.metadata() == {"format": "pt"}
    assert {path: data for path, data in snapshot().items() if not path.startswith("out")} == before


def test_one_file_into_an_empty_folder(run):
    write_model("gptq", shards=1)
    Path("in/model.safetensors").rename("in/gptq_model-4bit-32g.safetensors")
    Path("out").mkdir()
    assert run("repack in out --to awq --quiet") == ""
    assert_tensors(read_tensors(), tensors_of("awq"))
    assert len(list(Path("out").iterdir())) == 3


def test_the_quantisers_own_file_is_read_and_kept_true(run):
    write_model("gptq_v2")
    write_json("in/config.json", {"model_type": "llama"})
    write_json(
        "in/quantize_config.json", {"bits": 4, "group_size": 32, "format": "gptq_v2", "damp_percent": 0.1}
    )
    run("repack in out --to gptq")
    assert_tensors(read_tensors(), tensors_of("gptq"))
    assert read_settings() == read_json("out/quantize_config.json")
    assert (
        read_settings().items()
        >= {"format": "gptq", "checkpoint_format": "gptq", "damp_percent": 0.1}.items()
    )
    run("repack in awq --to awq")
    assert not Path("awq/quantize_config.json").exists()


def test_the_configuration_says_what_is_symmetric_and_what_is_not_quantised(run):
    layers = {name: Quantised.random(zero_points=(8, 8), group=96) for name in NAMES}
    router = {"model.layers.1.mlp.gate.weight": np.ones((2, 96), np.float16)}
    write_model("gptq", tensors_of("gptq", layers) | router, group_size=-1)
    run("repack in awq --to awq")
    assert read_settings("awq")["modules_to_not_convert"] == ["model.layers.1.mlp.gate"]
    run("repack awq out --to gptq")
    wanted = {
        "sym": True,
        "group_size": -1,
        "modules_in_block_to_quantize": [["mlp.down_proj", "mlp.up_proj"]],
    }
    assert read_settings().items() >= wanted.items()


def test_activation_order_goes_only_where_it_can_be_held(run, refusal):
    order = {f"{LAST}.g_idx": np.arange(96, dtype=np.int32) % 3}
    write_model("gptq", tensors_of("gptq") | order, desc_act=True)
    assert f"{LAST}.g_idx has an activation order" in refusal()
    run("repack in out --to gptq_v2")
    assert_tensors(read_tensors(), tensors_of("gptq_v2") | order)
    assert read_settings()["desc_act"]


def test_zero_points_of_0(run, refusal):
    layers = LAYERS | {LAST: Quantised.random(zero_points=(0, 3))}
    write_model("gptq", tensors_of("gptq", layers))
    assert f"{LAST}.qzeros stores 15" in refusal()
    assert f"{LAST}.qzeros has a zero point of 16" in refusal("repack in out --to awq --stored-15 16")
    run("repack in awq --to awq --stored-15 0")
    assert_tensors(read_tensors("awq"), tensors_of("awq", layers))
    assert "use gptq_v2" in refusal("repack awq out --to gptq")


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("gptq", {"bits": 8}, "has bits 8"),
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"rotation": "hadamard"}, "the setting rotation"),
        ("gptq", {"dynamic": {"-:.*down_proj": {}}}, "the setting dynamic"),
        ("gptq", {"novelty": 1}, "the setting 'novelty', which restride does not understand"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"checkpoint_format": "marlin"}, "format is 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "format is 'marlin'"),
        ("gptq", {"format": "gptq_v2"}, "both gptq and gptq_v2"),
        ("gptq", {"group_size": 48}, "_proj.scales has groups of 32, but the configuration says 48"),
        ("gptq", {"group_size": "32"}, "group_size '32'"),
        ("awq", {"version": "GEMV"}, "format is 'gemv'"),
    ],
)
def test_configurations_that_cannot_be_repacked(refusal, scheme, settings, message):
    write_model(scheme, **settings)
    assert message in refusal()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAST}.qzeros": None}, f"{LAST}.qzeros is missing"),
        ({f"{LAST}.qweight": None}, f"{LAST}.qweight is missing"),
        ({f"{LAST}.scales": np.ones((16, 3), np.float16)}, f"{LAST}.scales has shape (16, 3)"),
        ({f"{LAST}.scales": np.ones((3, 16), bool)}, f"{LAST}.scales has dtype bool"),
        ({f"{LAST}.qzeros": np.ones((3, 4), np.int32)}, f"{LAST}.qzeros has shape (3, 4)"),
        ({f"{LAST}.pre_quant_scale": np.ones(96, np.float16)}, f"{LAST}.pre_quant_scale is no tensor of awq"),
        ({"model.layers.0.mlp.act.scales": np.ones(16, np.float16)}, "only awq's loaders would apply it"),
    ],
)
def test_tensors_that_cannot_be_repacked(refusal, changes, message):
    write_model(
        "awq", {name: values for name, values in (tensors_of("awq") | changes).items() if values is not None}
    )
    assert message in refusal("repack in out --to gptq")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{}", "no quantization_config"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", '{"name": "caf\xe9"}'.encode("cp1252"), "it is not UTF-8"),
        ("config.json", b'{\n"a": 1,}', "line 2 column"),
        (INDEX, b"{}", "no weight_map"),
        (INDEX, b'{"weight_map": {"lost": "%s"}}' % SHARD.encode(), "'lost' is missing"),
        (INDEX, None, "their index is missing"),
        (SHARD, None, SHARD),
        (SHARD, b"\x10\0\0\0\0\0\0\0{", "truncated"),
    ],
)
def test_damaged_folders(refusal, name, data, message):
    write_model("gptq")
    Path("in", name).write_bytes(data) if data else Path("in", name).unlink()
    assert message in refusal()


def test_settings_that_only_gptq_has_stay_within_it(run, refusal):
    settings = {"rotation": "hadamard", "dynamic": {"-:.*o_proj": {}}}
    write_model("gptq", **settings)
    run("repack in out --to gptq_v2")
    assert read_settings() == SETTINGS["gptq_v2"] | settings
    assert "the setting rotation" in refusal("dequantize in plain")


def test_awq_is_told_of_plain_layers_outside_the_blocks(run):
    write_model("gptq", tensors_of("gptq") | {"model.project_in.weight": np.ones((8, 8), np.float16)})
    run("repack in out --to awq")
    assert read_settings()["modules_to_not_convert"] == ["model.project_in"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {"model.layers.2.mlp.up_proj.weight": np.ones((16, 96), "f2")},
            "model.layers.2.mlp.up_proj is not quantised",
        ),
        (tensors_of("awq", {"model.project_in": SYMMETRIC[LAST]}), "model.project_in would be quantised"),
        (tensors_of("awq", {LAST: LAYERS[LAST]}), "use gptq_v2"),
    ],
)
def test_what_gptqs_loaders_would_not_take(refusal, more, message):
    write_model("awq", tensors_of("awq", SYMMETRIC) | more)
    assert message in refusal("repack in out --to gptq")


@pytest.mark.parametrize(("label", "truth"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_a_symmetric_checkpoint_with_the_wrong_label(refusal, label, truth):
    write_model(label, tensors_of(truth, SYMMETRIC), sym=True)
    assert f"it looks like {truth}," in refusal()


def test_zero_points_that_borrowed(run):
    layer = Quantised.random()
    layer.zero_points[:4, 0] = 9, 6, 0, 9
    tensors = tensors_of("gptq_v2", {LAST: layer})
    borrowed = (tensors[f"{LAST}.qzeros"].view("u4") - 0x11111111).view("i4")
    write_model("gptq", tensors | {f"{LAST}.qzeros": borrowed}, shards=1)
    run("repack in out --to gptq_v2 --stored-15 borrow")
    assert_tensors(read_tensors(), tensors)


@pytest.mark.parametrize("places", [["text"], ["file"], ["top", "text", "file"]])
def test_every_copy_of_the_settings_is_found_and_rewritten(run, places):
    write_model("gptq")
    section = {"quantization_config": SETTINGS["gptq"]}
    config = {"model_type": "llama", "text_config": section if "text" in places else {}}
    write_json("in/config.json", config | (section if "top" in places else {}))
    if "file" in places:
        write_json("in/quantization_config.json", SETTINGS["gptq"])
    run("repack in out --to awq")
    assert read_settings() == SETTINGS["awq"]
    assert not [path for path in Path("out").glob("*.json") if "gptq" in path.read_text()]
    assert ("text" in places) == ("quantization_config" in read_json("out/config.json")["text_config"])
    run("dequantize in plain")
    assert not [path for path in Path("plain").glob("*.json") if "quant" in path.read_text()]


def test_the_files_that_transformers_would_load_are_the_model(run):
    write_model("gptq")
    save_file(tensors_of("gptq", SYMMETRIC), "in/model.safetensors")
    assert SHARD in run("repack in out --to awq")
    assert_tensors(read_tensors(), tensors_of("awq", SYMMETRIC))
    write_json("in/config.json", read_json("in/config.json") | {"transformers_weights": INDEX})
    run("repack in named --to awq")
    assert_tensors(read_tensors("named"), tensors_of("awq"))


def test_the_index_decides_which_tensors_count(run):
    write_model("gptq")
    stale = {"leftover": np.ones(3), f"{NAMES[0]}.bias": np.zeros(16, np.float16)}
    save_file(load_file(f"in/{SHARD}") | stale, "stale.safetensors")
    Path("stale.safetensors").replace(f"in/{SHARD}")
    assert "the index does not list them: leftover" in run("repack in out --to awq")
    assert_tensors(read_tensors(), tensors_of("awq"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_no_copy_is_more_open_than_its_original(run):
    write_model("gptq")
    Path("in/private").mkdir(0o700)
    Path("in/private/notes.txt").write_text("mine")
    for name in ("tokenizer.json", "config.json", SHARD, INDEX):
        Path("in", name).chmod(0o600)
    Path("in").chmod(0o750)
    run("repack in out --to awq")
    for copy in [Path("out"), *Path("out").rglob("*")]:
        assert not copy.stat().st_mode & ~Path("in", *copy.parts[1:]).stat().st_mode, copy


def test_where_the_output_may_not_go(refusal):
    write_model("gptq")
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    for target in ("in", "in/awq"):
        assert "stays untouched" in refusal(f"repack in {target} --to awq")
    for target in ("full", "full/notes.txt"):
        assert "not an empty folder" in refusal(f"repack in {target} --to awq")
    assert "create it first" in refusal("repack in a/b --to awq")
    assert "not a folder" in refusal("repack absent out --to awq")


def test_a_link_does_not_lead_the_output_into_the_model(refusal):
    write_model("gptq")
    link("link", "in")
    assert "stays untouched" in refusal("repack in link/awq --to awq")


@pytest.mark.parametrize(
    "name", ["../{}", "{cwd}/{}", "sub/../../{}", "..\\{}", "C:{}", "\0{}", "..", "config.json", "", 7]
)
def test_shard_names_cannot_lead_outside_the_folder(refusal, name):
    write_model("gptq")
    Path("in/sub").mkdir()
    Path("in", SHARD).rename(SHARD)
    name = name.format(SHARD, cwd=Path.cwd()) if isinstance(name, str) else name
    shard_of = read_json(f"in/{INDEX}")["weight_map"]
    write_json(
        f"in/{INDEX}", {"weight_map": {key: name if at == SHARD else at for key, at in shard_of.items()}}
    )
    assert "a shard is a .safetensors file beside the index" in refusal()


def test_links_out_of_the_folder_and_other_weights_are_not_copied(run, refusal):
    write_model("gptq")
    Path("notes.txt").write_text("mine")
    link(Path("in/vocab.txt"), "../notes.txt")
    Path("in/pytorch_model.bin").write_text("the old scheme")
    Path("in/pooling").mkdir()
    Path("in/pooling/config.json").write_text("nested")
    assert "pytorch_model.bin, vocab.txt" in run("repack in first --to awq")
    assert not {"vocab.txt", "pytorch_model.bin"} & {path.name for path in Path("first").iterdir()}
    assert Path("first/pooling/config.json").read_text() == "nested"

    Path("in", SHARD).rename(SHARD)
    link(Path("in", SHARD), f"../{SHARD}")
    assert "link that leads out" in refusal()


def test_a_snapshot_in_the_hubs_cache(run):
    write_model("gptq", folder="repo/snapshots/main")
    Path("repo/blobs").mkdir()
    for number, path in enumerate(list(Path("repo/snapshots/main").iterdir())):
        path.rename(f"repo/blobs/{number}")
        link(path, f"../../blobs/{number}")
    run("repack repo/snapshots/main out --to awq")
    assert_tensors(read_tensors(), tensors_of("awq"))
    assert Path("out/tokenizer.json").read_text() == "tokens"


def test_progress_runs_up_to_all_bytes(run, monkeypatch):
    write_model("gptq")
    reports = []
    bar = contextlib.nullcontext(lambda label, *counts: reports.append(counts))
    monkeypatch.setattr(output, "progress_bar", lambda is_wanted: bar)
    run("repack in out --to awq")
    assert reports == sorted(reports)
    assert reports[-1] == (sum(values.nbytes for values in tensors_of("awq").values()),) * 2


SIGNALS_ITSELF_WHEN_HALF_DONE = """
import contextlib, os, signal
from restride._cli import main, output
from restride._cli import output

def progress(label, done, total):
    if 2 * done > total:
        os.kill(os.getpid(), signal.{name})

signal.signal(signal.SIGINT, signal.default_int_handler)
output.progress_bar = lambda is_wanted: contextlib.nullcontext(progress)
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize(
    ("name", "exists"), [("SIGINT", False), ("SIGTERM", True), ("SIGKILL", False), ("SIGKILL", True)]
)
def test_an_interrupted_run_leaves_no_model_and_can_be_repeated(run, name, exists):
    write_model("gptq")
    if exists:
        Path("out").mkdir()
    before, number = snapshot(), int(signal.Signals[name])
    program = [sys.executable, "-c", SIGNALS_ITSELF_WHEN_HALF_DONE.format(name=name)]
    environment = os.environ | {"PYTHONPATH": str(Path(rs.__file__).parents[1])}
    status = subprocess.run(
        [*program, "repack", "in", "out", "--to", "awq"], env=environment, check=False
    ).returncode
    assert status == (-number if name == "SIGKILL" else 128 + number)
    left = {path: data for path, data in snapshot().items() if name != "SIGKILL" or ".restride-" not in path}
    assert left == before
    assert not [path for path in snapshot() if path.endswith("config.json") and path not in before]
    run("repack in out --to awq")
    assert_tensors(read_tensors(), tensors_of("awq"))


def test_peak_memory_stays_under_three_times_the_largest_tensor(run):
    """tracemalloc sees NumPy's arrays, which all results are, and not mapped files."""
    layer = Quantised.random(2048, 2048, 32).packed("gptq")
    write_model(
        "gptq", {f"layers.{index}.{key}": layer[key] for index in range(8) for key in layer}, shards=1
    )
    run("repack in compiled --to awq")
    tracemalloc.start()
    try:
        run("repack in out --to awq")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert layer["qweight"].nbytes < peak < 3 * layer["qweight"].nbytes
