# The study of the papers' claims: the PEL paper's optimiser and plain head, on a small network, run to a plateau
model:
  backbone: resnet18.tv_in1k
  scheduler:
    class_path: leafnet.WarmupCosine
  scheduler_interval: step
data:
  init_args:
    image_size: 96
    crop_share: 1.0
    batch_size: 32
    augmentation:
      {rotation: 15, translation: 0.05, scale: [0.85, 1.15], interpolation: bicubic, fill: edge, color_jitter: 0.1}
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 10
