# PEL on one stage of SoyAgeing (--data.stage)
data:
  class_path: leafnet.SoyAgeing
model:
  criterion:
    class_path: leafnet.PELLoss
