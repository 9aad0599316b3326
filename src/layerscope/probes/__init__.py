"""What is measured."""

from layerscope.probes.graph import ModelGraph

__all__ = [
    "ModelGraph",
]
