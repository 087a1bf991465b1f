"""Entry point of `python -m opserve`."""

from opserve.cli import main

main(prog_name="opserve")
