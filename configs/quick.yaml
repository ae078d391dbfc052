# An identifier in minutes on a laptop: a frozen backbone and whitened prototypes
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    views: 4
data:
  init_args:
    image_size: 224
    framing: pad
    crop_share: 1.0
    test_share: 0
