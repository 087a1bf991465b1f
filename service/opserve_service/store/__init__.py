"""The state that the service retains between requests: tensors and graphs."""
