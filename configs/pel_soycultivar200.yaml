# PEL on SoyCultivar200 (--data.part)
data:
  class_path: leafnet.SoyCultivar200
model:
  criterion:
    class_path: leafnet.PELLoss
