"""Tensor memory: the shared-memory arena, and blocks on GPUs and Ray nodes."""
