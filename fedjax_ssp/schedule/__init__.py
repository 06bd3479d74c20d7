"""Who works when. Nothing here depends on what the devices compute, or on JAX."""
