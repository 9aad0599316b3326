# @package callbacks
defaults:
  - gradients
  - weights
  - memory
  - graph
  - activations
  - attention
  - routers
  - optimizer
  - diagnostics
  - steps
  - _self_

gradients:
  is_default: true
weights:
  is_default: true
memory:
  is_default: true
graph:
  is_default: true
activations:
  is_default: true
attention:
  is_default: true
routers:
  is_default: true
optimizer:
  is_default: true
diagnostics:
  is_default: true
steps:
  is_default: true
