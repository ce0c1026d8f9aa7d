"""What every other package builds on: errors, records, random streams and tables."""
