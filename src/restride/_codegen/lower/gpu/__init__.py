"""The GPU lowering, for CUDA and OpenCL alike: aligned words in, through shared memory, aligned words out."""
