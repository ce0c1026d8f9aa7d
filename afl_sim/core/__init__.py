"""The pure step: the state, and the functions that turn one state into the next."""
