"""Problem in, launch configuration out. Nothing here imports Triton or touches a GPU."""
