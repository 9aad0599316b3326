"""What a probe sees: the watched model, and the readings of one sampled step."""
