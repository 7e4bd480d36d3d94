"""The benchmark's commands run, on their smallest cases. They check their own results."""

import json
import subprocess
import sys

import pytest

from tests.support.backends import need
from tests.support.processes import ROOT


def run_module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_streams_runs_only_the_rows_asked_for(tmp_path):
    path = tmp_path / "run.json"
    run_module("benchmarks", "streams", "--inputs", 4, "--only", "tiny", "crop", "--json", path)
    rows = json.loads(path.read_text())["seconds"]["streams"]
    assert list(rows) == ["tiny to NHWC", "from_frame, each crop new"]
    assert "| from_frame, each crop new |" in run_module("benchmarks.report", path)


@pytest.mark.slow
def test_small_is_timed_beside_a_checkout_as_plans_and_as_calls(tmp_path):
    path = tmp_path / "run.json"
    printed = run_module("benchmarks", "small", "--only", "tiny", "--beside", ROOT / "src", "--json", path)
    tables = json.loads(path.read_text())["seconds"]
    assert list(tables) == ["small beside", "small convert beside"]
    assert all(list(rows["tiny"]) == ["restride", "other"] for rows in tables.values())
    assert printed.count("geometric mean") == 2


@pytest.mark.slow
def test_formats_runs_only_the_rows_asked_for(tmp_path):
    path, rows = tmp_path / "run.json", ["quantize q4_1, float16", "dequantize nf4 double, float16"]
    run_module("benchmarks", "formats", "--peers", "--match", *rows, "--json", path)
    assert list(json.loads(path.read_text())["seconds"]["formats"]) == rows


@pytest.mark.slow
def test_patterns_has_a_table_for_the_tiny_call(tmp_path):
    need("einops")
    path = tmp_path / "run.json"
    run_module("benchmarks", "patterns", "--peers", "--only", "shuffle 4", "tiny array", "--json", path)
    tables = json.loads(path.read_text())["seconds"]
    assert [list(rows) for rows in tables.values()] == [["pixel shuffle 4"], ["tiny array"]]


@pytest.mark.slow
def test_serving_runs_only_the_rows_asked_for(tmp_path):
    path = tmp_path / "run.json"
    run_module("benchmarks", "serving", "--peers", "--only", "step", "--json", path)
    assert list(json.loads(path.read_text())["seconds"]["serving"]) == [
        "step, scales from the data",
        "step, one given scale",
    ]


@pytest.mark.slow
def test_cliffs_has_numpy_beside_each_seed(tmp_path):
    path = tmp_path / "run.json"
    run_module("benchmarks", "cliffs", "--seeds", 1, 2, "--only", "seed", "--json", path)
    rows = json.loads(path.read_text())["seconds"]["cliffs"]
    assert [{"restride", "numpy"} <= row.keys() for row in rows.values()] == [True, True]


@pytest.mark.slow
def test_resizing_has_a_peer_that_gives_the_same_pictures(tmp_path):
    need("cv2")
    path = tmp_path / "run.json"
    run_module("benchmarks", "resizing", "--only", "to 224 x 224", "frames", "boxes", "--json", path)
    rows = json.loads(path.read_text())["seconds"]["resizing"]
    assert [row.keys() for row in rows.values()] == [{"restride", "opencv"}] * 5


@pytest.mark.slow
def test_costs_are_fitted_to_what_was_measured(tmp_path):
    path = tmp_path / "timings.jsonl"
    run_module("benchmarks.fit", "measure", path, "--seeds", 0, 2)
    printed = run_module("benchmarks.fit", "solve", path)
    assert printed.count("behind the best on 1 cases") == 4
    assert "short_src_run=" in printed
