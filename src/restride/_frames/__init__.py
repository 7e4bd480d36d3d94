"""Camera and video frames, to and from tensors of any format."""

from restride._frames.api import CHANNEL_NAMES, from_frame, to_frame
from restride._frames.form import Form, lay_out
from restride._frames.frame import Frame
from restride._frames.geometry import read_cuts, read_sides
from restride._frames.letterboxing import Letterbox, letterbox
from restride._frames.processors import Preprocessor, preprocessor
from restride._frames.tasks import PICTURES

__all__ = [
    "CHANNEL_NAMES", "PICTURES", "Form", "Frame", "Letterbox", "Preprocessor",
    "from_frame", "lay_out", "letterbox", "preprocessor", "read_cuts", "read_sides", "to_frame",
]  # fmt: skip
