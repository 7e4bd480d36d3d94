"""`restride tune` and `restride cache`, and the file of exported results."""

import json
import random
from pathlib import Path

import pytest

import restride as rs
from restride._runtime import disk, tuned
from restride._runtime.cpu import device as cpu
from restride._runtime.tuning import exchange
from tests.cli.samples import DATA, assert_equal, counting
from tests.runtime.tuning.rigging import later_is_faster, result
from tests.support.seeds import for_seeds

SAMPLE = DATA / "stored" / "tuning-v1.json"
TUNE = "tune RC CR --size R=96,C=200 --level fast"


def test_tune_says_what_won_and_by_how_much_and_arrays_get_it(restride, backend, monkeypatch):
    later_is_faster(monkeypatch, candidates=1)
    said = restride(f"{TUNE} --device {backend.name}")
    assert " wins: 500.00 ms against the default's 1.00 s, 50% less time." in said
    assert "; tuned" in rs.plan(backend.put(counting(96, 200)), "RC", "CR").explain()
    assert restride(f"{TUNE} --device {backend.name}").startswith("Already tuned at level fast")


def test_tune_shows_its_progress_on_a_terminal(restride, monkeypatch):
    later_is_faster(monkeypatch)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "2/2" in restride.run(TUNE).err


def test_tune_says_when_nothing_is_gained(restride, monkeypatch):
    later_is_faster(monkeypatch, candidates=0)
    assert restride(TUNE).startswith("The default wins")
    assert restride(f"{TUNE} -q") == ""
    assert restride("tune RC CR --size R=0,C=2").startswith("Nothing to tune")
    assert "give each axis an extent" in restride.refuses("tune RC CR")


def test_commands_say_when_results_cannot_be_stored(restride, unwritable_cache, monkeypatch):
    later_is_faster(monkeypatch, candidates=0)
    assert "cannot store the result" in restride.refuses(TUNE)
    assert "3 of 3 results could not be stored" in restride.refuses(f"cache import '{SAMPLE}'")


def test_import_says_when_results_push_one_another_out(restride):
    Path("many.json").write_text(exchange.to_text(result((size,)) for size in range(1, 71)))
    assert "6 of 70 results could not be stored" in restride.refuses("cache import many.json")


def test_lists_exports_clears_and_imports(restride, cache):
    assert "0 results" in restride("cache")
    results = [result((3, 4), threads=128), result((5, 6))]
    for each in results:
        tuned.keep(each)
    disk.compiled("source", "toolchain", lambda: b"binary")
    (cache / "notes.txt").touch()
    listed = restride("cache list")
    assert all(part in listed for part in (str(cache), "1 kernel,", "2 results", "3x4", "threads=128"))

    assert "Exported 2 results" in restride("cache export results.json")
    restride("cache clear kernels")
    assert (len(disk.files(disk.KERNELS)), len(tuned.stored())) == (0, 2)
    restride("cache clear")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.txt"]
    assert "Imported 2 results" in restride("cache import results.json")
    assert sorted(tuned.stored()) == results


def test_the_sample_of_version_1_opens_whole_and_is_used(restride, monkeypatch):
    restride(f"cache import '{SAMPLE}'")
    restride("cache export again.json")
    assert json.loads(Path("again.json").read_text())["results"] == json.loads(SAMPLE.read_text())["results"]

    monkeypatch.setattr(cpu, "identity", lambda: "cpu: skylake-avx512, 2 threads")
    x = counting(300, 400)
    plan = rs.plan(x, "RC", "CR")
    assert "; tuned" in plan.explain()
    assert_equal(plan(x), x.T.copy())
    assert "; tuned" in rs.plan(counting(1, 16, 64, 64), "NCHW", "NCHW4c", dtype="float16").explain()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[:-9], "truncated"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "no whole number"),
        (lambda text: text.replace('"version": 1', '"version": 1,'), "line 3"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[]", "does not hold restride's tuning results"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2,"),
        (lambda text: text.replace('"results"', '"other"'), "no list of results"),
        (lambda text: text.replace('"heavy"', "7"), "number 3 is damaged"),
        (lambda text: text + " " * exchange.MAX_BYTES, "16 MiB"),
    ],
)
def test_a_bad_file_is_refused_whole(restride, change, complaint):
    Path("bad.json").write_text(change(SAMPLE.read_text()))
    assert complaint in restride.refuses("cache import bad.json")
    assert not tuned.stored()


def test_paths_that_are_no_files_are_refused(restride):
    assert "cannot read 'absent.json'" in restride.refuses("cache import absent.json")
    assert "name a file" in restride.refuses("cache import .")
    assert "there is no folder" in restride.refuses("cache export absent/results.json")


def test_a_mangled_file_is_refused_or_read_soundly():
    odd = [
        None,
        True,
        -1,
        0,
        1.5,
        1 << 70,
        float("nan"),
        "",
        "\ud800",
        "x" * 5000,
        [],
        [[]],
        [0],
        {},
        {"x": "y"},
    ]

    def mangled(rng):
        document = holder = json.loads(SAMPLE.read_text())
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], (dict, list)) and holder[key] and rng.random() < 0.8):
                break
            holder = holder[key]
        holder[key] = rng.choice(odd)
        contents = bytearray(json.dumps(document).encode())
        if rng.random() < 0.3:
            contents[rng.randrange(len(contents))] = rng.randrange(256)
        return bytes(contents)

    outcomes = set()

    def check(seed):
        try:
            results = exchange.from_bytes(mangled(random.Random(seed)))
        except rs.Error:
            outcomes.add("refused")
            return
        outcomes.add("read")
        assert len(exchange.from_bytes(exchange.to_text(results).encode())) == len(results)
        assert all(tuned.keep(each) and tuned.nearest(*each.key) == each for each in results)

    for_seeds(400, "exported results", check)
    assert outcomes == {"refused", "read"}


def test_export_does_not_replace_a_file_of_tensors(restride):
    Path("model.safetensors").write_bytes(b"weights")
    assert "name a .json file" in restride.refuses("cache export model.safetensors")
    assert Path("model.safetensors").read_bytes() == b"weights"
