"""The fourth step: binding a call's arrays to a loaded program, and running it."""
