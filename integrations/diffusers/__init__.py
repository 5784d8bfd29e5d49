"""diffusers' pipelines and transformers: alone, under its context parallelism, and under xDiT."""
