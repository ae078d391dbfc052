# PEL on SoyGlobal
data:
  class_path: leafnet.SoyGlobal
  init_args:
    batch_size: 64
model:
  criterion:
    class_path: leafnet.PELLoss
    init_args:
      beta: 8
  optimizer:
    init_args:
      lr: 0.01
