"""The graph IR, primitives, ops, transforms and wire protocol, shared by the SDK and service."""

# The version of both distributions, `opserve` and `opserve-client`.
__version__ = "0.2.0.dev0"
