"""Tools for seeing a layout: its formula, its picture, and which layout some bytes are in."""
