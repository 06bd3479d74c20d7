"""Turns jobs into results: the pure programs of a device and of the server, and the executors that run them."""
