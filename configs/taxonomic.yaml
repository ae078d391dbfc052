# finetune.yaml with the taxonomic loss, for your own data with ranks above the class
# The paper's settings are in taxonomic_plantclef2015.yaml. Their steps are too large for a small collection.
model:
  backbone: convnext_tiny.fb_in22k
  stages: 3
  head_init: prototypes
  layer_decay: 0.85
  criterion:
    class_path: leafnet.TaxonomicLoss
    init_args:
      base: {class_path: torch.nn.CrossEntropyLoss, init_args: {label_smoothing: 0.1}}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 0.001, weight_decay: 0.05}
  scheduler:
    class_path: leafnet.WarmupCosine
  scheduler_interval: step
data:
  init_args:
    image_size: 224
    crop_share: 1.0
    batch_size: 32
    val_share: auto
    augmentation:
      {rotation: 15, translation: 0.05, scale: [0.85, 1.15], interpolation: bicubic, fill: edge, color_jitter: 0.1}
trainer:
  max_epochs: 30
