"""The sparse phase: four kernels beside torch.sparse, SciPy and MKL, and two graph networks."""
