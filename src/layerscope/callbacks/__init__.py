"""Front ends that turn a training framework's events into monitor calls."""
