# PEL on Cotton80
data:
  class_path: leafnet.Cotton80
model:
  criterion:
    class_path: leafnet.PELLoss
