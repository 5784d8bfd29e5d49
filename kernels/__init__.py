"""The bundled kernels.

`device/` holds the code that runs on the GPU, and the files here launch it. Only `reference`,
`operands` and `tables` can be imported without Triton.
"""
