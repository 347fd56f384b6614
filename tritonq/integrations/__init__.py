"""All that leans on the internals of transformers and accelerate."""
