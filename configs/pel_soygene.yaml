# PEL on SoyGene
data:
  class_path: leafnet.SoyGene
model:
  criterion:
    class_path: leafnet.PELLoss
    init_args:
      beta: 8
trainer:
  max_epochs: 200
