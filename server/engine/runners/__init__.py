"""One runner for each kind of model: causal, pooling, diffusion and media encoder."""
