# @package callbacks
graph:
  _target_: layerscope.callbacks.ModelGraph
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  depth: null
  loss: false
  target_key: null
  backward: false
  executor: false
  max_operations: 100000
