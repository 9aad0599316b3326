# @package callbacks
report:
  _target_: layerscope.callbacks.Report
  enabled: true
  strict: false
  prefix: ''
  module: null
  is_default: false
  path: null
