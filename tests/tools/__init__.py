"""Tools that check the package without a GPU, or on every architecture. Some benchmarks use them too."""
