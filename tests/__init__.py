"""A regular package, or one of this name that some library installs would take its place."""
