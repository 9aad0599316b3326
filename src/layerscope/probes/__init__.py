"""What is measured."""

from layerscope.probes.graph import ModelGraph
from layerscope.probes.receptive_field import EffectiveReceptiveField
from layerscope.probes.samples import Samples

__all__ = [
    "EffectiveReceptiveField",
    "ModelGraph",
    "Samples",
]
