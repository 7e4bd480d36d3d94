"""The example that classifies a video's frames."""

import runpy

from tests.support.backends import need, unavailable
from tests.support.processes import ROOT


def test_a_resnet_recognises_photographs_that_went_through_a_video(capsys):
    for module in ("av", "torch", "safetensors"):
        need(module)
    need("skimage.data", "examples")
    hub = need("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        hub.hf_hub_download("microsoft/resnet-50", "config.json")
    except OSError as error:
        unavailable("peers", f"the model cannot be downloaded: {error}")

    runpy.run_path(str(ROOT / "examples" / "classify_video.py"), run_name="__main__")
    decoded, coffee, cat = capsys.readouterr().out.splitlines()
    assert "yuv420p bt709 limited" in decoded
    assert coffee.startswith("coffee: espresso")
    assert cat.startswith(("chelsea: Egyptian cat", "chelsea: tabby", "chelsea: tiger cat"))
