"""The base class of `Tensor`. It has its own module so that its stub can be generated."""


class OpMethods:
    """Has one method per op, which `opserve.tensor` attaches."""
