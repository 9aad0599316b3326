"""The Weights & Biases sink."""

from layerscope.sinks.wandb.sink import WandB

__all__ = ["WandB"]
