"""The search for faster schedules than the default."""
