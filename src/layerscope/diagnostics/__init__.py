"""Rules that turn summaries into findings."""
