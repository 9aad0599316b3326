# @package callbacks
samples:
  _target_: layerscope.callbacks.Samples
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  every_n_epochs: null
  every_n_steps: null
  data: null
  max_examples: 8
  input_key: null
  input_fn: null
  layer: null
  kinds: null
  sample_rate: null
  ignore_index: 255
  max_size: 256
  max_seconds: 5.0
