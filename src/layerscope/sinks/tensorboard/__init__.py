"""The TensorBoard sink."""

from layerscope.sinks.tensorboard.sink import TensorBoard

__all__ = ["TensorBoard"]
