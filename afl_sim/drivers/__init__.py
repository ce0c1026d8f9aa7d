"""Fast ways to call the core's transition: from the host, and in a compiled loop."""
