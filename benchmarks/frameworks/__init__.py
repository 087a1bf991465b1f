"""One adapter per framework. Each process imports only its own."""
