"""The second step: from Work and a Target to kernels and their source text. It needs no driver."""
