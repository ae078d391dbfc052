# PEL on SoyLocal
data:
  class_path: leafnet.SoyLocal
model:
  criterion:
    class_path: leafnet.PELLoss
