"""The loader that finds the scale of a group of weights, and quantises the group while it is in registers."""
