"""The kernels and their launchers. A launcher is given its configuration, and knows of no table and no self-check."""
