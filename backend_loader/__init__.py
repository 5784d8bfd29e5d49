"""Find, load and probe the backends. Each has a file here; `catalogue` lists them."""
