"""A run as one JAX function: the host plans it, and a scan over rounds computes it."""
