# An identifier in minutes on a laptop: two frozen backbones and whitened prototypes
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    extra_backbones: [vit_small_patch14_dinov2.lvd142m@196]
    class_tokens: true
    views: 4
    view_budget: 800
    relighting: 0.05
data:
  init_args:
    image_size: 224
    framing: pad
    crop_share: 1.0
    test_share: 0
