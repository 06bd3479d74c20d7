"""A site's side of a served study."""
