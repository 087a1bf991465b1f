"""The passes that turn a graph of primitives into a plan of fused loops, for any device."""
