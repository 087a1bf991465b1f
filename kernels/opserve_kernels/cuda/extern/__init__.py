"""The library routines that the GPU back end calls, on CuPy arrays."""
