"""Benchmarks of layers and whole models, as rows of a table. `tritonq bench` and the scripts in bench/ run them."""
