"""Statistics beside training: each is a one-shot question, and runs alike on local files and on sites."""
