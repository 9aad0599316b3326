# Nothing here knows of layerscope: `+layerscope=[...]` adds to `callbacks`.
callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: loss/valid

lr: 0.003
epochs: 12

hydra:
  run:
    dir: runs/hydra/${now:%Y-%m-%d_%H-%M-%S}
