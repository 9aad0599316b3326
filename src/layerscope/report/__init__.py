"""The HTML report, drawn from a run folder."""
