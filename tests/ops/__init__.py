"""Tests of the ops' results, through the SDK, against references that share no code with them.

To cover a new op, add a row to its family's module in `table`. The generic tests then check its
values, derivatives, batching and validation errors.
"""
