"""Benchmark inputs, programs and reference results."""
