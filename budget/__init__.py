"""Density and precision for each head, under the ceiling of a quality."""
