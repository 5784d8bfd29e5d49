"""Find, load and probe the backends."""
