"""Conversions as part of another library's graph. Each module is imported once that library's array is seen."""
