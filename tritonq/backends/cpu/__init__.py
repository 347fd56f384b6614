"""The CPU back end: C kernels, compiled for this machine at first use, that run on torch's own threads."""
