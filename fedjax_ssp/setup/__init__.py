"""From a config to all that a run needs, checked before anything is trained or written."""
