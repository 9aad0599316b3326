# @package callbacks
gradients:
  _target_: layerscope.callbacks.GradientHistograms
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
  after_clipping: false
