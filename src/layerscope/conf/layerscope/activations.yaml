# @package callbacks
activations:
  _target_: layerscope.callbacks.ActivationStats
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  every_n_steps: 50
  include: null
  exclude: null
  bins: 64
  histograms: true
  stats: [std]
  scale: linear
  group_depth: null
  gradients: true
  unit_axis: null
