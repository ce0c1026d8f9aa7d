"""What an experiment is: its settings, where they come from, and the simulation they give."""
