"""Devices: compiling, allocating and launching. Drivers are imported here only, and only when used."""
