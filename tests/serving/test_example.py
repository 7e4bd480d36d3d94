"""The example that generates text from a paged fp8 cache."""

import re
import runpy

import pytest

from tests.support.backends import need, unavailable
from tests.support.processes import ROOT


@pytest.mark.slow
def test_a_model_answers_from_a_paged_cache_much_as_it_would_in_float32(capsys):
    need("torch"), need("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "paged_cache.py"))
    try:
        need("huggingface_hub").hf_hub_download(example["MODEL"], "model.safetensors")
    except OSError as error:
        unavailable("peers", f"the model cannot be downloaded: {error}")

    example["main"]()
    printed = capsys.readouterr().out
    same, count = map(int, re.search(r"(\d+) of (\d+) tokens", printed).groups())
    assert "Paris" in printed
    assert same >= 0.85 * count >= 10
