"""Pure JAX, with no config: local steps, aggregation, the comparison, and the programs of a device and the server."""
