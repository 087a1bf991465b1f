"""Runs parsed requests on workers, independently of HTTP."""
