"""HTTP messages, the transports that send them, and the retry policy."""
