"""Graphs of ops: parsed and validated once, then applied to inputs of any shapes."""
