"""The coordinator's side of a served study."""
