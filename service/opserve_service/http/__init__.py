"""HTTP infrastructure for the routes: request bodies, responses, routing and middleware."""
