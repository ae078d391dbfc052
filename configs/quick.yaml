# An identifier in a minute on a laptop: each leaf cut out, a frozen backbone, and whitened prototypes
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    leaf_pooling: true
    views: 2
    answer_views: 1
    view_budget: 3000
    bf16: true
data:
  init_args:
    find_leaves: true
    image_size: 224
    framing: pad
    crop_share: 1.0
    batch_size: 64
    test_share: 0
