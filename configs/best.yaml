# Slower, and usually more accurate on photos: quick.yaml joined with DINOv2 at a larger size
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  frozen:
    views: 4
    extra_backbones: [convnext_tiny.fb_in22k@224]
data:
  init_args:
    image_size: 336
    framing: pad
    crop_share: 1.0
    test_share: 0
