"""A sampling run in any host: its settings, plans, layer states and statistics."""
