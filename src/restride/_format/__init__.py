"""What users write down: the notation, presets, formats and pixel formats. Mostly tables of data."""
