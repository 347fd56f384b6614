"""What `convert` learns by running the float model."""
