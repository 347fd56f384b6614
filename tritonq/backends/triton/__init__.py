"""The Triton back end: kernels and their launchers. The only package that imports Triton."""
