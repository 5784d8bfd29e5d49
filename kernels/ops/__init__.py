"""Triton kernels, each beside its launcher. Importing any of them imports Triton."""

from ..jit.private_triton import import_triton

import_triton()
