"""One module per `make bench-*` target."""
