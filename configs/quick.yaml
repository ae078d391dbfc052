# An identifier in a minute or two on a laptop: each leaf cut out, two frozen backbones, and whitened prototypes
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    extra_backbones: [vit_small_patch14_dinov2.lvd142m@168]
    leaf_pooling: true
    views: 2
    answer_views: 1
    view_budget: 1000
    relighting: 0.05
    bf16: true
data:
  init_args:
    find_leaves: true
    image_size: 224
    framing: pad
    crop_share: 1.0
    batch_size: 64
    test_share: 0
