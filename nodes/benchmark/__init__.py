"""The benchmark node: one workflow, sampled with stock attention and with several settings."""
