"""The HTTP routes, and the application that serves them."""
