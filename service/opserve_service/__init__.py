"""The HTTP service: it checks requests, plans them, and hands them to a worker."""
