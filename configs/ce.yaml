# Cross-entropy with the PEL paper's settings, on your own data
model:
  criterion:
    class_path: torch.nn.CrossEntropyLoss
