# The most accurate, at over twice quick.yaml's work: DINOv2-B in place of DINOv2-S
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    extra_backbones: [vit_base_patch14_dinov2.lvd142m@168]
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
