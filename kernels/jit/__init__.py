"""Compile and launch kernels: CUDA C++ through NVRTC and the driver, and Triton."""
