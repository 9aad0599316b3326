"""The Hydra config group."""
