# @package callbacks
weights:
  _target_: layerscope.callbacks.WeightStats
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
  stats: [norm]
  scale: linear
  group_depth: null
  buffers: false
  update_ratio: true
