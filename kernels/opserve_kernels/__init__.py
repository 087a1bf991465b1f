"""Tensor programs, from ops down to machine code."""
