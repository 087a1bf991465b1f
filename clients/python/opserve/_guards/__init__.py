"""Guards, which detect a change in the Python state that a traced function has read."""
