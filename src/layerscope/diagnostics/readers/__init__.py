"""The readings that only the rules need. `gathering.py` asks a sampled step for them."""
