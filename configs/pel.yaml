# Prototype-enhanced Learning with the paper's settings, on your own data
# The defaults are that paper's: ResNet-50, 448 px, SGD, batch 8, 120 epochs. See them with --print_config.
model:
  criterion:
    class_path: leafnet.PELLoss
