"""The first step: from formats, dtypes and value rules to Work. It needs no array and no device."""
