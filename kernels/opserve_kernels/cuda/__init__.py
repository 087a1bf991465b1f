"""The GPU back end: a CUDA template for each kernel kind, and the code generated to fill it."""
