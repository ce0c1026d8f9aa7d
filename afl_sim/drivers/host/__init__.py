"""The driver that calls the step from Python, with jobs trained ahead on threads or in batches."""
