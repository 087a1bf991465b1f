"""The worker processes that run kernels, and their supervision."""
