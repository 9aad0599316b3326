# @package callbacks
optimizer:
  _target_: layerscope.callbacks.OptimizerStats
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  every_n_steps: 50
  states: false
  include: null
  exclude: null
