"""The CPU as a device: the JIT, the worker threads and launches."""
