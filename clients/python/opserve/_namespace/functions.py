"""One function per op. Type checkers read the stub that `make generated` writes."""

from opserve.tensor import OP_FUNCTIONS

__all__ = list(OP_FUNCTIONS)
globals().update(OP_FUNCTIONS)
