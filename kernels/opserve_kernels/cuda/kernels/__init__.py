"""One module for each kernel kind, with the CUDA template that it schedules and instantiates."""
