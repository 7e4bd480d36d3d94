"""Classify a frame of a video with a ResNet, going from the decoder's YUV to the model's input in one pass.

    pip install av huggingface_hub safetensors scikit-image torch
    python examples/classify_video.py

The video is made on the spot from photographs that scikit-image ships. The weights (47 MB) come from Hugging Face.
"""

import io
import json
from pathlib import Path

import av
import skimage.data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

import restride as rs

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
WIDTH, HEIGHT = 600, 400
BT709, LIMITED_RANGE = 1, 1
"""FFmpeg's codes."""


def encode(photos):
    """An MPEG-4 video that has one frame for each photograph, and states its matrix and range."""
    video = io.BytesIO()
    with av.open(video, "w", format="matroska") as container:
        stream = container.add_stream("mpeg4", rate=25, width=WIDTH, height=HEIGHT, bit_rate=20_000_000)
        stream.codec_context.colorspace, stream.codec_context.color_range = BT709, LIMITED_RANGE
        for photo in photos:
            picture = av.VideoFrame.from_ndarray(photo, format="rgb24")
            container.mux(stream.encode(picture.reformat(WIDTH, HEIGHT, "yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode())
    return io.BytesIO(video.getvalue())


def model_input(video):
    """The middle square of each frame. The decoder's planes are read where they lie."""
    with av.open(video) as container:
        frames = [rs.Frame.from_av(frame) for frame in container.decode(video=0)]
    print(f"Decoded {len(frames)} of {frames[0]}")
    square = ((WIDTH - HEIGHT) // 2, 0, HEIGHT, HEIGHT)
    batch = torch.empty(len(frames), 3, 224, 224)
    return rs.from_frame(frames, "NCHW", crop=square, size=(224, 224), mean=MEAN, std=STD, out=batch)


def resnet18(x, weights):
    def convolved(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *statistics)

    x = functional.max_pool2d(convolved(x, "conv1", "bn1", stride=2).relu(), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = convolved(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1).relu()
        y = convolved(y, f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            x = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def main():
    photos = {"coffee": skimage.data.coffee(), "chelsea": skimage.data.chelsea()}
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    # That model comes without the names of ImageNet's classes.
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

    scores = resnet18(model_input(encode(photos.values())), weights).softmax(1)
    for name, score, index in zip(photos, *scores.max(1), strict=True):
        print(f"{name}: {labels[str(int(index))]} ({score:.0%})")


if __name__ == "__main__":
    main()
