"""The Open Inference Protocol, served under /v2."""
