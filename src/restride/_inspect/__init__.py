"""Tools for seeing a layout: its formula, the presets, and which layout some bytes are in."""
