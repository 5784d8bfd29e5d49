"""The bundled kernels. `engines` computes attention; only `ops` needs Triton to be imported."""
