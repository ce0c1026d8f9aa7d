"""The two ways to call the step: from the host, and in a compiled loop."""
