"""Hugging Face's image processors, as calls of the engine."""

from restride._frames.processors.preprocessor import Preprocessor, preprocessor

__all__ = ["Preprocessor", "preprocessor"]
