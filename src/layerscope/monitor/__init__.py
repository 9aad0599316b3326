"""Scheduling probes, guarding them, and handing their records to sinks."""
