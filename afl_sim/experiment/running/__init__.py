"""One invocation on a run folder, from its plan to its summary."""
