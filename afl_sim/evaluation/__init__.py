"""When a model is scored, and the columns that its scores give."""
