"""Recognizing weights whose stored numbers are not the values that they stand for."""

from typing import Any

import torch
from torch import Tensor, nn

from layerscope.compat.modules import own_buffers, own_parameters
from layerscope.hooks.names import join, named_modules

_PLAIN = (nn.Parameter, Tensor, type(None))


def quantized_weights(model: nn.Module) -> list[str]:
    """The names of such tensors, and of the weights that modules hold in a packed form."""
    found = []
    for name, module in named_modules(model).items():
        own = {**own_buffers(module), **own_parameters(module)}
        for key, tensor in own.items():
            # Where integers or 8-bit floats stand beside a scale, as with GPTQ, they are codes.
            if (type(tensor) not in _PLAIN and _is_quantized_kind(tensor)) or (
                tensor is not None and _may_be_code(tensor) and any("scale" in k for k in own)
            ):
                found.append(join(name, key))
        if type(module).__module__.startswith("torch.ao.nn."):
            found += [join(name, key) for key in _packed(module)]
    return found


def _packed(module: Any) -> list[str]:
    """`torch.ao` has no parameters, but a method that unpacks the weights, which is slow."""
    if callable(getattr(module, "weight", None)):
        return ["weight"]
    if not type(module).__module__.endswith(".dynamic.modules.rnn"):
        return []
    if hasattr(module, "num_layers"):
        directions = ("", "_reverse") if module.bidirectional else ("",)
        ends = [f"_l{layer}{way}" for layer in range(module.num_layers) for way in directions]
    else:  # a cell, or a layer's holder of packed weights
        ends = [""] if hasattr(module, "get_weight") else []
    return [f"weight_{kind}{end}" for end in ends for kind in ("ih", "hh")]


def _is_quantized_kind(tensor: Any) -> bool:
    kind = type(tensor)
    library = kind.__module__.partition(".")[0]
    if library == "bitsandbytes":  # it quantizes when the weight is moved to its device
        return _may_be_code(tensor) or getattr(tensor, "quant_state", None) is not None
    return library == "torchao" or kind.dequantize is not Tensor.dequantize


def _may_be_code(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return (dtype is torch.int32 or dtype.itemsize == 1) and dtype is not torch.bool
