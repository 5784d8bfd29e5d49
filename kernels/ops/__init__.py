"""Triton kernels, each beside its launcher. Importing any of them imports Triton."""
