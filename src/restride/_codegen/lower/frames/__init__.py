"""The code that makes patches of pixels from a frame, and a frame from them, for every schedule and device."""
