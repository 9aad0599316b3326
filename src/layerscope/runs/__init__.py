"""The run folder's format, for writing and reading."""
