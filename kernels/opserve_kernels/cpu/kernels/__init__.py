"""CPU kernels, one for each kind of loop, with the functions that schedule them."""
