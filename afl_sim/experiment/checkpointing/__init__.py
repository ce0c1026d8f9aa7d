"""A state on disk, and the version of the format. It knows nothing of configs."""
