"""The Triton back end, and the only package that imports Triton. `dispatch` chooses what to launch from `kernels`."""
