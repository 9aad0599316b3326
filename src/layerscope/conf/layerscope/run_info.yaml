# @package callbacks
run_info:
  _target_: layerscope.callbacks.RunInfo
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  config: null
  backup: false
  exclude: null
  root: null
