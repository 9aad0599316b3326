# @package callbacks
memory:
  _target_: layerscope.callbacks.MemoryUsage
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  every_n_steps: 50
