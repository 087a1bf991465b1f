"""From a plan to a program: row tiling, kernel scheduling and memory planning."""
