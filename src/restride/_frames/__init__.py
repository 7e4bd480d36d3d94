"""Camera and video frames, to and from tensors of any format."""
