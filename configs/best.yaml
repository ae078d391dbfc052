# The most accurate, at five times quick.yaml's work: ConvNeXt at two sizes, and a larger DINOv2
model:
  backbone: convnext_tiny.fb_in22k
  frozen:
    extra_backbones: [convnext_tiny.fb_in22k@224, vit_base_patch14_dinov2.lvd142m@224]
    class_tokens: true
    views: 4
    view_budget: 800
    relighting: 0.05
data:
  init_args:
    image_size: 448
    framing: pad
    crop_share: 1.0
    test_share: 0
