"""The few types that every layer shares. Nothing here imports another part of the pack."""
