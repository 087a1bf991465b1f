"""Automatic differentiation and vmap, as transformations of graphs."""
