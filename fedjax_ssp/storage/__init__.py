"""The run folder: its logs, its checkpoints and its model."""
