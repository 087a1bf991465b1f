"""Building blocks of models."""

from opserve.nn.cell import Cell
from opserve.parameter import Parameter

__all__ = ["Cell", "Parameter"]
