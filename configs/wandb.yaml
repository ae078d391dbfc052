# Add after another recipe to log to Weights & Biases as well
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: leafnet
