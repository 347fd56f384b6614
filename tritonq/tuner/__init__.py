"""Run the search of `tritonq.backends.triton.tiling` on the real kernels, and store what it finds."""
