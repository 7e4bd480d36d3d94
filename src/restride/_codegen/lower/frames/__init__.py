"""The code that makes words of pixels from a frame, and a frame from them, for every schedule and device."""
