# Cross-entropy, matched to pel_soyglobal.yaml
data:
  class_path: leafnet.SoyGlobal
  init_args:
    batch_size: 64
model:
  optimizer:
    init_args:
      lr: 0.01
