"""The primitives that every op is built from, each with its type, derivative and batching rules."""
