# @package callbacks
erf:
  _target_: layerscope.callbacks.EffectiveReceptiveField
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  every_n_epochs: null
  every_n_steps: null
  data: null
  max_examples: 16
  input_key: null
  input_fn: null
  layer: null
  wrt: null
  position: null
  variant: absolute
  input_layout: null
  layer_layout: null
  token_grid: null
  colormap: inferno
  log_scale: false
