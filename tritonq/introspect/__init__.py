"""Questions about the modules of other libraries: their forwards, hooks, caches, heads and files."""
