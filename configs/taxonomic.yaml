# The taxonomic loss with the paper's settings, on your own data with ranks above the class
# The paper gives no batch size or weight decay: these are 32 and none.
data:
  init_args:
    image_size: 224
    framing: crop
    crop_share: 1.0
    batch_size: 32
    augmentation: {rotation: 10, translation: 0.15, scale: [0.8, 1.2], shear: 10}
model:
  criterion:
    class_path: leafnet.TaxonomicLoss
  optimizer:
    init_args: {lr: 0.01, weight_decay: 0}
  scheduler:
    init_args:
      milestones: [30, 60, 90]
trainer:
  max_epochs: 100
