"""The run folder: its files, its checkpoints, and whether a config belongs to it."""
