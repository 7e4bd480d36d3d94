"""Tensors in files: a reader and a writer for each kind of file, and conversion from one file to another."""
