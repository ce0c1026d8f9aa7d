"""Clients with state, written with the public fields of `Client` alone."""
