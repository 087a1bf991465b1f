"""Runs or records ops on graph nodes, underneath `Tensor` and the transforms."""
