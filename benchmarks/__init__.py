"""Benchmarks of opserve against PyTorch, JAX, NumPy, CuPy and Triton Inference Server."""
