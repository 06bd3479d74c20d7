"""How good the global model is."""
