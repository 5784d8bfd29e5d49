"""Benchmarks. `command` is `python -m attention_pilot bench`."""
