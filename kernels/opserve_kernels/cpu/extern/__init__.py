"""The library routines that the CPU back end calls."""
