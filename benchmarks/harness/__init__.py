"""Timing, worker processes, command-line options and reports."""
