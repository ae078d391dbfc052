# PEL on sweet cherry (--data.split_seed 0 to 9)
data:
  class_path: leafnet.SweetCherry
model:
  criterion:
    class_path: leafnet.PELLoss
