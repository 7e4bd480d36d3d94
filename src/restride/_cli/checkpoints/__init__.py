"""Whole models. A command plans its steps from the headers and the configuration, and `writing` takes them in turn."""
