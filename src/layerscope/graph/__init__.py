"""Tracing a model into nodes and edges."""
