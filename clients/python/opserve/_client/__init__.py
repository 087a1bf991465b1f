"""The blocking and asynchronous clients, and the leases of the tensors that they keep."""
